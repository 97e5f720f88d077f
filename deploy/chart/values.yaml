image:
  repository: maskd
  # Empty is the chart's appVersion.
  tag: ""
imagePullSecrets: []

replicas: 2

# The daemon takes a worker for every two cores of the limit, up to four.
# docs/operations.md derives the memory. Raise it with --cache-bytes and --compile-memory.
resources:
  requests: {cpu: "2", memory: 3Gi}
  limits: {cpu: "4", memory: 8Gi}

# Clients are admitted by a token, a certificate or both. Either needs tls.secretName.
tls:
  # A kubernetes.io/tls Secret for RELEASE.NAMESPACE.svc.
  secretName: ""
  # Admit only clients that the Secret's ca.crt has signed.
  clientCertificates: false
token:
  # A Secret whose key `token` lists bearer tokens, one to a line.
  secretName: ""
# Serve anyone whom the network policy lets through.
insecure: false

# More flags of `maskd serve`, such as --cache-bytes=2G.
extraArgs: []
# Variables of the daemon, as in a container. OTEL_EXPORTER_OTLP_ENDPOINT turns tracing on.
env: []

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 60

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  # Peers as in a NetworkPolicy.
  clients:
    - podSelector:
        matchLabels: {maskd-client: "true"}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Rules as in a NetworkPolicy. Only tracing needs any: to its collector, and to DNS.
  egress: []

podMonitor:
  # Needs the Prometheus operator.
  enabled: false
  labels: {}

nodeSelector: {}
tolerations: []

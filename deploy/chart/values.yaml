# With engine.enabled, the chart deploys vLLM or SGLang with the daemon as its sidecar.
# Otherwise it deploys a pool of daemons.
engine:
  enabled: false
  # vllm or sglang.
  kind: vllm
  # A hub name, or a path in one of extraVolumeMounts.
  model: ""
  # The engine's image with the client added: see docs/operations.md.
  image: {repository: "", tag: "", digest: "", pullPolicy: IfNotPresent}
  replicas: 1
  # The engine's own backend serves, and maskd says what it would have done.
  shadow: false
  # More flags of the engine, such as --tool-call-parser=hermes.
  extraArgs: []
  # As in a container. The plug-in's MASKD_* options go here.
  env: []
  envFrom: []
  resources:
    limits: {nvidia.com/gpu: "1"}
  extraVolumeMounts: []
  shmSize: 8Gi
  # The longest that downloading and loading the model may take.
  startupSeconds: 1800
  service: {type: ClusterIP, port: 8000, annotations: {}}

# The daemon's image.
image:
  repository: maskd
  # Empty is the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Empty is the release's name.
fullnameOverride: ""

# Of a pool.
replicas: 2

# The daemon's. It takes a worker for every two cores of the limit, up to four.
# docs/operations.md derives the memory, and examples/small.yaml needs far less.
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {cpu: "4", memory: 9Gi}

# A pool's clients are admitted by a token, a certificate or both. Either needs tls.secretName.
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
# Volumes of the pod, and the daemon's mounts of them.
extraVolumes: []
extraVolumeMounts: []

# Of a pool.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 60

disruptionBudget:
  enabled: true

# Beside an engine, it guards only the daemon's metrics, and leaves the engine's port open.
networkPolicy:
  enabled: true
  # Peers as in a NetworkPolicy.
  clients:
    - podSelector:
        matchLabels: {maskd-client: "true"}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Rules as in a NetworkPolicy. A pool needs some only for tracing: to its collector, and to DNS.
  # An engine's egress is free unless this lists rules.
  egress: []

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

serviceAccount:
  create: false
  # Empty is the release's name if it is created, and otherwise the namespace's default.
  name: ""
  annotations: {}

# On every object.
commonLabels: {}
# On the Deployment.
annotations: {}
podAnnotations: {}
podLabels: {}
priorityClassName: ""
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Empty spreads the pods over the nodes, where that is possible.
topologySpreadConstraints: []
# An engine's new pod needs a spare GPU, unless this lets an old one go first.
strategy:
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

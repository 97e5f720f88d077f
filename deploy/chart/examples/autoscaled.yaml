# A growing pool behind client certificates, with the Prometheus operator and tracing.
tls: {secretName: maskd-tls, clientCertificates: true}
autoscaling: {enabled: true, maxReplicas: 16}
podMonitor:
  enabled: true
  labels: {release: prometheus}
extraArgs: [--cache-bytes=2G, --workers=3]
resources:
  limits: {memory: 11Gi}
env:
  - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring.svc:4317"}
networkPolicy:
  egress:
    - ports: [{port: 4317}, {port: 53, protocol: UDP}, {port: 53, protocol: TCP}]

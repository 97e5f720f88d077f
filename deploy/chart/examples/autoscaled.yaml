# A growing pool behind client certificates, with the Prometheus operator.
tls: {secretName: maskd-tls, clientCertificates: true}
autoscaling: {enabled: true, maxReplicas: 16}
podMonitor:
  enabled: true
  labels: {release: prometheus}
extraArgs: [--cache-bytes=2G, --workers=3]

# Scrapes the daemon and the engine in each pod of deploy/sidecar. Needs the Prometheus operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: maskd-sidecars
spec:
  selector:
    matchLabels: {maskd-sidecar: "true"}
  podMetricsEndpoints:
    # Prometheus finds the ports of a native sidecar like any other container's.
    - port: maskd-metrics
      # The alert rules expect the daemons under this job.
      relabelings: [{targetLabel: job, replacement: maskd}]
    - port: http

{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "maskd.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # Makes the job "maskd", as the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}

{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "maskd.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The alert rules expect the daemons under this job.
      relabelings: [{targetLabel: job, replacement: maskd}]
    {{- if .Values.engine.enabled }}
    - port: http
      relabelings: [{targetLabel: job, replacement: {{ .Values.engine.kind }}}]
    {{- end }}
{{- end }}

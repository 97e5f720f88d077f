{{- define "maskd.selector" -}}
app.kubernetes.io/name: maskd
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "maskd.metadata" -}}
name: {{ .Release.Name }}
labels:
  {{- include "maskd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

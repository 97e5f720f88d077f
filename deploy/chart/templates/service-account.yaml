{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "maskd.serviceAccount" . | quote }}
  labels: {{ include "maskd.labels" (list . dict) }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}

apiVersion: v1
kind: Service
metadata:
  {{- include "maskd.metadata" (list . dict) | nindent 2 }}
  {{- if .Values.engine.enabled }}
  annotations: {{ toJson .Values.engine.service.annotations }}
  {{- end }}
spec:
  selector:
    {{- include "maskd.selector" . | nindent 4 }}
  {{- if .Values.engine.enabled }}
  type: {{ .Values.engine.service.type }}
  ports:
    - {name: http, port: {{ .Values.engine.service.port }}, targetPort: http}
  {{- else }}
  # Headless, so that each client sees every pod and chooses its own.
  clusterIP: None
  ports:
    - {name: grpc, port: 7464, targetPort: grpc}
  {{- end }}

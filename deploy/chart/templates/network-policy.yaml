{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "maskd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: grpc}]
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{port: metrics}]
  egress: {{ toJson .Values.networkPolicy.egress }}
{{- end }}

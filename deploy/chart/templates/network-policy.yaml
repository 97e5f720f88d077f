{{- if .Values.networkPolicy.enabled }}
{{- $limitsEgress := or (not .Values.engine.enabled) .Values.networkPolicy.egress }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "maskd.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $limitsEgress }}, Egress{{ end }}]
  ingress:
    {{- if .Values.engine.enabled }}
    - ports: [{port: http}]
    {{- else }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: grpc}]
    {{- end }}
    # By number, since not every network plug-in knows the names of a sidecar's ports.
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{port: 9464}]
  egress: {{ toJson .Values.networkPolicy.egress }}
{{- end }}

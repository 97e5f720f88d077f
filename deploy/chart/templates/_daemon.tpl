{{- define "maskd.daemon" -}}
{{- $isPool := not .Values.engine.enabled -}}
name: maskd
{{ include "maskd.image" (list .Values.image .Chart.AppVersion) }}
args:
  - serve
  # The probes use the socket, since gRPC probes cannot do TLS.
  - --listen=unix:/run/maskd/maskd.sock
  - --metrics-listen=0.0.0.0:9464
  {{- if $isPool }}
  - --listen=0.0.0.0:7464
  {{- end }}
  {{- if .Values.tls.secretName }}
  - --tls-cert=/etc/maskd/tls/tls.crt
  - --tls-key=/etc/maskd/tls/tls.key
  {{- end }}
  {{- if .Values.tls.clientCertificates }}
  - --tls-client-ca=/etc/maskd/tls/ca.crt
  {{- end }}
  {{- if .Values.token.secretName }}
  - --token-file=/etc/maskd/token/token
  {{- end }}
  {{- if .Values.insecure }}
  - --insecure
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
env: {{ toJson .Values.env }}
ports:
  - {name: metrics, containerPort: 9464}
  {{- if $isPool }}
  - {name: grpc, containerPort: 7464}
  {{- end }}
startupProbe:
  exec: {command: [maskd, health]}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 60
{{- if $isPool }}
readinessProbe:
  exec: {command: [maskd, health]}
  periodSeconds: 10
  timeoutSeconds: 8
{{- else }}
# No readiness probe: it would take unconstrained traffic off the pod too.
restartPolicy: Always
{{- end }}
livenessProbe:
  exec: {command: [maskd, health, --live]}
  periodSeconds: 20
  timeoutSeconds: 8
resources: {{ toJson .Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: run, mountPath: /run/maskd}
  {{- if .Values.tls.secretName }}
  - {name: tls, mountPath: /etc/maskd/tls, readOnly: true}
  {{- end }}
  {{- if .Values.token.secretName }}
  - {name: token, mountPath: /etc/maskd/token, readOnly: true}
  {{- end }}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

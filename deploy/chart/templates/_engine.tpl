{{- define "maskd.engine" -}}
{{- $engine := .Values.engine -}}
name: {{ $engine.kind }}
{{ include "maskd.image" (list $engine.image "") }}
{{- if eq $engine.kind "vllm" }}
command: [vllm, serve]
args:
  - {{ quote $engine.model }}
  - --scheduler-cls=maskd_client.engines.vllm.Scheduler
{{- else }}
command: [python3, -m, sglang.launch_server]
args:
  - {{ print "--model-path=" $engine.model | quote }}
  - --grammar-backend=maskd
  - --enable-metrics
{{- end }}
  - --host=0.0.0.0
  - --port=8000
  {{- range $engine.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: MASKD_TARGET, value: "unix:/run/maskd/maskd.sock"}
  - {name: MASKD_SHADOW, value: {{ quote $engine.shadow }}}
  - {name: HOME, value: /home/engine}
  - {name: USER, value: engine}
  {{- range $engine.env }}
  - {{ toJson . }}
  {{- end }}
envFrom: {{ toJson $engine.envFrom }}
ports:
  - {name: http, containerPort: 8000}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 8
  failureThreshold: {{ div $engine.startupSeconds 10 }}
readinessProbe:
  httpGet: {path: /health, port: http}
  timeoutSeconds: 8
resources: {{ toJson $engine.resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: run, mountPath: /run/maskd}
  - {name: shm, mountPath: /dev/shm}
  - {name: home, mountPath: /home/engine}
  {{- range $engine.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- $engine := .Values.engine }}
{{- $admits := or .Values.token.secretName .Values.tls.clientCertificates }}
{{- if $engine.enabled }}
{{- if not (and $engine.model $engine.image.repository (or $engine.image.tag $engine.image.digest)) }}
{{- fail "an engine needs engine.model, and engine.image with a repository and a tag or a digest" }}
{{- else if or $admits .Values.tls.secretName .Values.insecure .Values.autoscaling.enabled }}
{{- fail "tls, token, insecure and autoscaling are for a pool, and a sidecar serves only its own pod" }}
{{- end }}
{{- else if and $admits (not .Values.tls.secretName) }}
{{- fail "a token or client certificates need tls.secretName" }}
{{- else if not (or $admits .Values.insecure) }}
{{- fail "set engine.enabled; or for a pool, tls.secretName with token.secretName or tls.clientCertificates; or insecure=true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "maskd.metadata" (list . dict) | nindent 2 }}
  annotations: {{ toJson .Values.annotations }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ ternary $engine.replicas .Values.replicas $engine.enabled }}
  {{- end }}
  # Clients need a moment to find a new pod in DNS before the old one drains.
  minReadySeconds: 10
  {{- if $engine.enabled }}
  progressDeadlineSeconds: {{ add $engine.startupSeconds 600 }}
  {{- end }}
  strategy: {{ toJson (ternary (pick .Values.strategy "type") .Values.strategy (eq (get .Values.strategy "type") "Recreate")) }}
  selector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "maskd.labels" (list . .Values.podLabels) }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      enableServiceLinks: false
      serviceAccountName: {{ include "maskd.serviceAccount" . | quote }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ ternary 60 30 $engine.enabled }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "maskd.selector" . | nindent 14 }}
      {{- end }}
      # One user for the daemon and an engine, since the socket and the tables are private to it.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- if $engine.enabled }}
      initContainers:
        - {{ include "maskd.daemon" . | indent 10 | trim }}
      containers:
        - {{ include "maskd.engine" . | indent 10 | trim }}
      {{- else }}
      containers:
        - {{ include "maskd.daemon" . | indent 10 | trim }}
      {{- end }}
      volumes:
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        {{- if $engine.enabled }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $engine.shmSize }}}
        - name: home
          emptyDir: {}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.token.secretName }}
        - name: token
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}

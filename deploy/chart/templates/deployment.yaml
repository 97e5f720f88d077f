{{- $admits := or .Values.token.secretName .Values.tls.clientCertificates }}
{{- if and $admits (not .Values.tls.secretName) }}
{{- fail "a token or client certificates need tls.secretName" }}
{{- else if not (or $admits .Values.insecure) }}
{{- fail "set tls.secretName with token.secretName or tls.clientCertificates; or insecure=true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "maskd.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # Clients need a moment to find a new pod in DNS before the old one drains.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "maskd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "maskd.selector" . | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "maskd.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: maskd
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            # The probes use the socket, since gRPC probes cannot do TLS.
            - --listen=unix:/run/maskd/maskd.sock
            - --listen=0.0.0.0:7464
            - --metrics-listen=0.0.0.0:9464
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
            - {name: grpc, containerPort: 7464}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [maskd, health]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            exec: {command: [maskd, health]}
            periodSeconds: 10
            timeoutSeconds: 8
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
      volumes:
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.token.secretName }}
        - name: token
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}

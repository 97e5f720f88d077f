# vLLM with maskd as a native sidecar. Needs Kubernetes 1.29.
# The engine's image is vLLM's with the client added: see docs/operations.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, maskd-sidecar: "true"}
      # For a Prometheus without the operator. With it, see deploy/monitoring.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      # One user for both, since the socket and the tables are private to it.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: maskd
          image: maskd:0.3.0
          restartPolicy: Always
          args: [serve, "--metrics-listen=0.0.0.0:9464"]
          ports:
            - {name: maskd-metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [maskd, health]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # No readiness probe: it would take unconstrained traffic off the pod too.
          livenessProbe:
            exec: {command: [maskd, health, --live]}
            periodSeconds: 10
            timeoutSeconds: 8
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "4", memory: 9Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: maskd, mountPath: /run/maskd}
      containers:
        - name: vllm
          image: vllm-with-maskd:0.36.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --scheduler-cls=maskd_client.engines.vllm.Scheduler
          env:
            - {name: MASKD_TARGET, value: "unix:/run/maskd/maskd.sock"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: maskd, mountPath: /run/maskd}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
      volumes:
        - name: maskd
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: home
          emptyDir: {}

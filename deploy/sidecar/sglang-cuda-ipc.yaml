# SGLang with a sidecar that writes masks straight into the engine's GPU memory.
#
# Both containers need the same GPU, which takes a shared DRA claim (Kubernetes 1.34 and NVIDIA's
# DRA driver; the device plug-in cannot do it), one process namespace and one /dev/shm. It does not
# work across MIG instances, and the daemon's CUDA context takes 300 to 800 MB of the GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sglang-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang, maskd-sidecar: "true"}
      # For a Prometheus without the operator. With it, see deploy/monitoring.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      shareProcessNamespace: true
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: sglang-gpu}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: maskd
          image: maskd:0.3.0-cuda
          restartPolicy: Always
          args: [serve, --cuda, "--metrics-listen=0.0.0.0:9464"]
          ports:
            - {name: maskd-metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [maskd, health]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: [maskd, health, --live]}
            periodSeconds: 10
            timeoutSeconds: 8
          resources:
            claims: [{name: gpu}]
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "4", memory: 9Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: maskd, mountPath: /run/maskd}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: sglang
          image: sglang-with-maskd:1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --grammar-backend=maskd
            - --enable-metrics
          env:
            - {name: MASKD_TARGET, value: "unix:/run/maskd/maskd.sock"}
            - {name: MASKD_TRANSPORT, value: cuda_ipc}
            - {name: HOME, value: /home/sglang}
            - {name: USER, value: sglang}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            claims: [{name: gpu}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: maskd, mountPath: /run/maskd}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/sglang}
      volumes:
        - name: maskd
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: home
          emptyDir: {}

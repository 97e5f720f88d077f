# SGLang with a small sidecar: one worker, one compile at a time, and lower limits.
engine:
  enabled: true
  kind: sglang
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  image: {repository: sglang-with-maskd, tag: 1.0.1}
extraArgs:
  [--workers=1, --compilers=1, --cache-bytes=128M, --compile-memory=384M, --worker-memory=256M]
resources:
  requests: {cpu: 500m, memory: 768Mi}
  limits: {cpu: "2", memory: 2Gi}

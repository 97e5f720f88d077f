# vLLM with its sidecar, in shadow mode, with the Prometheus operator. To switch, remove `shadow`.
engine:
  enabled: true
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  image: {repository: vllm-with-maskd, tag: 0.36.0}
  shadow: true
  extraArgs: [--enable-auto-tool-choice, --tool-call-parser=hermes]
podMonitor:
  enabled: true
  labels: {release: prometheus}
prometheusRule:
  enabled: true
  labels: {release: prometheus}

"""A real SGLang server on the CPU."""

import sys
from pathlib import Path

import vllm_server
from cases import MODEL
from huggingface_hub import snapshot_download

LAUNCHER = Path(__file__).with_name("sglang_cpu.py")
MASKS = "--grammar-backend=maskd"
DRAFTS = "--speculative-algorithm=MASKD"
# Given a name, each of SGLang's processes asks the hub for files that the model lacks, and retries.
FOLDER = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
FLAGS = f"""--served-model-name={MODEL} --host=127.0.0.1 --device=cpu --dtype=float32
--attention-backend=torch_native --sampling-backend=pytorch --skip-server-warmup --enable-metrics
--context-length=1024 --max-total-tokens=4096 --max-running-requests=8 --sleep-on-idle"""


class Server(vllm_server.Server):
    command = (sys.executable, LAUNCHER, f"--model-path={FOLDER}", *FLAGS.split())
    environment = vllm_server.ENVIRONMENT | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
    }

    def passes(self):
        """Those for prompts too. It counts passes outside CUDA graphs as well."""
        return self.metric("sglang:cuda_graph_passes_total")

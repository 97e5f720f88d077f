"""vLLM's own mask kernel does not run in Triton's interpreter, but it has the same for CPUs.

A server's worker imports this for `--worker-extension-cls`.
"""

from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

StructuredOutputsWorker.apply_grammar_bitmask = CPUStructuredOutputsWorker.apply_grammar_bitmask


class StockMasks:
    pass

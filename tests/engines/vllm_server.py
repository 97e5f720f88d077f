"""A real vLLM server on the CPU."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request

import openai
import psutil
from cases import MODEL, ROOT
from daemons import eventually
from prometheus_client.parser import text_string_to_metric_families

SCHEDULER = "--scheduler-cls=maskd_client.engines.vllm.Scheduler"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
FLAGS = """--host=127.0.0.1 --dtype=float32 --enforce-eager --max-model-len=1024
--max-num-seqs=8 --max-num-batched-tokens=512 --enable-auto-tool-choice --tool-call-parser=hermes"""

CURRENT = ROOT / ".venv-engines/vllm/current"


class Server:
    """vLLM 0.32's build for CPUs, which takes spans but no drafts."""

    model = MODEL
    # `vllm serve` looks up a distribution called vllm, and the CPU build has another name.
    command = (sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={MODEL}")
    command += tuple(FLAGS.split())
    environment = ENVIRONMENT

    def __init__(self, *flags, **variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*self.command, f"--port={port}", *flags],
            env=os.environ | self.environment | variables,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        try:
            eventually(self._is_up, 400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
            self._process.terminate()
            for process in psutil.wait_procs(children, 15)[1]:
                process.kill()
        self._process.kill()
        self._process.wait()
        self._log.close()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def chat(self, prompt, schema=None, **options):
        if schema is not None:
            options["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": schema},
            }
        messages = [{"role": "user", "content": prompt}]
        options = {"temperature": 0, "max_tokens": 150} | options
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def calls(self, messages, stream, **options):
        """The tool calls of one turn, as the next turn's messages hold them."""
        create = self.client.chat.completions.create
        options = {"temperature": 1} | options
        response = create(model=self.model, messages=messages, stream=stream, **options)
        if not stream:
            return [call.model_dump() for call in response.choices[0].message.tool_calls or ()]
        calls = {}
        for delta in (d for chunk in response for d in chunk.choices[0].delta.tool_calls or ()):
            function = {"name": delta.function.name, "arguments": ""}
            call = {"id": delta.id, "type": "function", "function": function}
            call = calls.setdefault(delta.index, call)
            call["function"]["arguments"] += delta.function.arguments or ""
        return list(calls.values())

    def page(self):
        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            return page.read().decode()

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.page())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def passes(self):
        return self.metric("vllm:iteration_tokens_total_count")

    def _is_up(self):
        assert self._process.poll() is None, self.log()[-6000:]
        return "Application startup complete" in self.log()


class CurrentServer(Server):
    """`vllm serve` from the official wheel, with its GPU kernels in Triton's interpreter.

    Each request costs about 0.3 s a pass, so keep the outputs short.
    """

    environment = ENVIRONMENT | {
        "PYTHONPATH": str(CURRENT),
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        # With no device visible, vLLM does not insist that Triton has a driver.
        "CUDA_VISIBLE_DEVICES": "",
    }

    @property
    def command(self):
        return (
            sys.executable,
            ROOT / "tests/engines/quick_triton.py",
            "serve",
            self.model,
            *FLAGS.split(),
        )

"""`make bench-vllm`: a five-field extraction on a real vLLM server, with maskd and without."""

import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
from cases import PERSON, PROMPTS
from vllm_server import SCHEDULER, Server

ROUNDS = 3


def measure(server, prompts):
    """Seconds and forward passes until all are answered."""
    passes, began = server.passes(), time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        responses = list(threads.map(lambda prompt: server.chat(prompt, PERSON), prompts))
    seconds = time.perf_counter() - began
    for response in responses:
        jsonschema.validate(json.loads(response.choices[0].message.content), PERSON)
    return seconds, server.passes() - passes


def test_extraction(daemon):
    starting = {"maskd": Server(SCHEDULER, MASKD_TARGET=daemon.target), "stock": Server()}
    with starting["maskd"], starting["stock"]:
        for server in starting.values():
            measure(server, PROMPTS)
        prompts = itertools.cycle(PROMPTS)
        for concurrency in (1, 8):
            runs = {name: [] for name in starting}
            for _ in range(ROUNDS):
                batch = list(itertools.islice(prompts, concurrency))
                for name, server in starting.items():
                    runs[name].append(measure(server, batch))
            for name, results in runs.items():
                seconds, passes = map(statistics.mean, zip(*results, strict=True))
                print(
                    f"\nconcurrency {concurrency}, {name}: {seconds:.2f} s, {passes:.1f} passes",
                    end="",
                )

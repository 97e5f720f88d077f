"""The memory of a daemon's processes under load: python -m benchmarks.sizing [FLAGS OF serve]"""

import argparse
import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

import maskd_client as mc
from maskd._api.daemon import started
from maskd.bench import corpus, llama3

RECURRING = 36
_BATCH = 64
_ROUNDS = 4
_POLL_SECONDS = 0.5
_DERIVING_SECONDS = 20


def measure(flags: Sequence[str], cases: list[corpus.Case]) -> Iterator[tuple[str, int]]:
    """Each stage, with the most MiB that it took. The first schemas recur, and the rest do not."""
    tokenizer, peak, is_over = llama3.load(), [0], threading.Event()
    with started(*flags) as (target, daemon), contextlib.ExitStack() as stack:

        def watch() -> None:
            while not is_over.wait(_POLL_SECONDS):
                peak.append(_mebibytes(daemon.pid))

        def stage(name: str) -> tuple[str, int]:
            most, peak[:] = max(*peak, _mebibytes(daemon.pid)), [0]
            return name, most

        stack.callback(is_over.set)
        threading.Thread(target=watch).start()
        client = stack.enter_context(mc.connect(target, tokenizer, timeout=60))
        yield stage("one engine connected")
        recurring, others = cases[:RECURRING], cases[RECURRING:]
        for _ in range(_ROUNDS):
            _serve(client, tokenizer, (recurring * _BATCH)[:_BATCH])
        # The deriver has a low priority, so a busy machine may keep it from ever finishing.
        client._session.fetcher.settle(_DERIVING_SECONDS)
        yield stage(f"{len(recurring)} recurring schemas")
        for start in range(0, len(others), _BATCH):
            _serve(client, tokenizer, others[start : start + _BATCH])
        if others:
            yield stage(f"then {len(others)} more, once each")


def _serve(client: mc.Client, tokenizer: Any, cases: list[corpus.Case]) -> None:
    specs = (mc.JsonSchema(case.schema, best_effort=True) for case in cases)
    live = [
        (client.open(compiled.result()), iter(corpus.encode(tokenizer, case.documents[0])[:200]))
        for case, compiled in zip(cases, list(map(client.compile_async, specs)), strict=True)
        if not compiled.exception()
    ]
    while live:
        client.step([seq for seq, _ in live]).wait()
        for seq, tokens in live:
            with contextlib.suppress(mc.TokenRejected):
                seq.accept([next(tokens, tokenizer.eos_token_id)])
        live = [(seq, tokens) for seq, tokens in live if not seq.finished]


def _mebibytes(pid: int) -> int:
    """The proportional set size, which counts shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total >> 20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="schemas in MaskBench's format")
    parser.add_argument("--schemas", type=int, default=536)
    args, of_serve = parser.parse_known_args()
    found = corpus.read_folder(args.corpus) if args.corpus else corpus.built_in()
    found = [case for case in found if case.documents]
    chosen = random.Random(0).sample(found, min(len(found), args.schemas))
    for name, most in measure(of_serve, chosen):
        print(f"{name}: {most} MiB", flush=True)

"""Three ways to choose a task's tokens greedily, each as it runs in a vLLM server."""

import json
from collections import deque
from typing import Any

import torch
import xgrammar

import maskd_client as mc
from benchmarks.accuracy.tasks import Task
from maskd_client.engines._local.loop import MAX_DRAFT
from maskd_client.engines._serving.options import Options


def _calls(task: Task) -> str:
    """The structural tag that vLLM's `hermes` parser derives for a strict tool, under "auto"."""
    assert task.function is not None
    start = f'{{"name": {json.dumps(task.function["name"])}, "arguments": '
    content = {"type": "json_schema", "json_schema": task.schema}
    tags = [
        {"begin": f"<tool_call>{gap}{start}", "content": content, "end": f"}}{gap}</tool_call>"}
        for gap in ("\n", "")
    ]
    calls = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags}
    return json.dumps({"type": "structural_tag", "format": calls})


class Output:
    """One task's output with no mask. The other sides choose their tokens differently."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.passes = 0

    def extend(self, logits: torch.Tensor) -> None:
        self.passes += self._needs_pass()
        self.tokens.append(self._choose(logits.clone()))

    def close(self) -> None:
        pass

    def _needs_pass(self) -> bool:
        return True

    def _choose(self, logits: torch.Tensor) -> int:
        return int(logits.argmax())


class Xgrammar:
    def __init__(self, tokenizer: Any, width: int) -> None:
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width)
        # Compiling lazily gives the same masks sooner.
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, enable_dynamic_compilation=True
        )
        special = {
            token for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        self._special = list(special - set(info.stop_token_ids))

    def __call__(self, task: Task) -> Output:
        if task.function:
            return _XgrammarOutput(self._compiler.compile_structural_tag(_calls(task)), [])
        grammar = self._compiler.compile_json_schema(json.dumps(task.schema), any_whitespace=True)
        # vLLM keeps special tokens out of JSON, which xgrammar alone does not.
        return _XgrammarOutput(grammar, self._special)


class _XgrammarOutput(Output):
    def __init__(self, grammar: xgrammar.CompiledGrammar, banned: list[int]) -> None:
        super().__init__()
        self._matcher, self._banned = xgrammar.GrammarMatcher(grammar), banned

    def close(self) -> None:
        del self._matcher

    def _choose(self, logits: torch.Tensor) -> int:
        bitmask = xgrammar.allocate_token_bitmask(1, len(logits))
        self._matcher.fill_next_token_bitmask(bitmask)
        xgrammar.apply_token_bitmask_inplace(logits[None], bitmask)
        logits[self._banned] = -torch.inf
        if not self._matcher.accept_token(token := int(logits.argmax())):
            raise RuntimeError(f"xgrammar allows no token after {self.tokens}")
        return token


class Maskd:
    def __init__(self, client: mc.Client) -> None:
        self._client = client

    def __call__(self, task: Task) -> Output:
        options = Options().for_schemas(compact=False, for_calls=bool(task.function))
        spec: mc.Spec = mc.JsonSchema(task.schema, **options)
        if task.function:
            spec = mc.Tools([task.function], "auto", format="hermes", **options)
        return _MaskdOutput(self._client, self._client.open(self._client.compile(spec)))


class _MaskdOutput(Output):
    """A pass verifies a draft, which is the forced span and then the client's guess.

    The logits along the part of a draft that is right are those of the output itself, so the
    passes can be counted without running the model on the rest.
    """

    def __init__(self, client: mc.Client, seq: mc.Sequence) -> None:
        super().__init__()
        self._client, self._seq = client, seq
        self._draft: deque[int] = deque()
        self._look_ahead()

    def close(self) -> None:
        self._seq.close()

    def _look_ahead(self) -> None:
        self._step = self._client.step([self._seq], jump=True)
        self._span = deque(self._step.forced()[0])
        self._step.wait()

    def _needs_pass(self) -> bool:
        if not self.tokens:
            # The pass that reads the prompt has no draft.
            return True
        if self._draft and self._draft.popleft() == self.tokens[-1]:
            return False
        [guess] = self._client.propose([self._seq], MAX_DRAFT)
        self._draft = deque([*self._span, *guess][:MAX_DRAFT])
        return True

    def _choose(self, logits: torch.Tensor) -> int:
        if self._span:
            return self._span.popleft()
        self._step.apply(logits[None])
        self._seq.accept([token := int(logits.argmax())])
        if not self._seq.finished:
            self._look_ahead()
        if self._seq.error is not None:
            raise self._seq.error
        return token

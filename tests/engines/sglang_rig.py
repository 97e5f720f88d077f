"""SGLang's own grammar manager, requests and mask stage, without the GPU that its server needs."""

import contextlib
import types
from array import array
from unittest import mock

import sglang_cpu  # noqa: F401
import torch
import transformers
from cases import MODEL


def tokenizer_with(*markers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.additional_stop_token_ids = None
    return tokenizer


TOKENIZER = tokenizer_with("<think>", "</think>")
WIDTH, EOS = 49_280, 2

from sglang.srt import plugins  # noqa: E402
from sglang.srt.constrained import grammar_manager  # noqa: E402
from sglang.srt.layers import dp_attention  # noqa: E402
from sglang.srt.managers.req import Req  # noqa: E402
from sglang.srt.managers.scheduler_components import batch_result_processor  # noqa: E402
from sglang.srt.runtime_context import get_context, get_parallel  # noqa: E402
from sglang.srt.sampling.grammar_mask import build_grammar_mask  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm  # noqa: E402

plugins.load_plugins()
Results = batch_result_processor.SchedulerBatchResultProcessor
DRAFTS = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 8}


@contextlib.contextmanager
def manager(group=None, tokenizer=TOKENIZER, **server_args):
    size = torch.distributed.get_world_size() if group else 1
    ranks = types.SimpleNamespace(
        world_size=size, cpu_group=group, first_rank=0, is_first_rank=not (group and group.rank())
    )
    with (
        get_context().override_server_args(**{"grammar_backend": "maskd"} | server_args) as args,
        get_parallel().override(tp_rank=0, pp_rank=0),
        mock.patch.object(dp_attention, "get_dp_tp_group", return_value=ranks),
    ):
        config = types.SimpleNamespace(
            vocab_size=WIDTH, hf_eos_token_id={EOS}, think_end_ids=[49_153]
        )
        scheduler = types.SimpleNamespace(
            server_args=args,
            tokenizer=tokenizer,
            model_config=config,
            dp_tp_group=ranks,
            dp_tp_cpu_group=group,
            pp_group=None,
        )
        made = grammar_manager.GrammarManager(scheduler)
        try:
            yield made
        finally:
            backend = getattr(made.grammar_backend, "grammar_backend", made.grammar_backend)
            if hasattr(backend, "service"):
                backend.service.close()


def admit(grammars, reasoning=False, **constraint):
    params = SamplingParams(**{"max_new_tokens": 200} | constraint)
    params.normalize(TOKENIZER)
    request = Req("id", "x", array("q", [1]), params, eos_token_ids={EOS}, vocab_size=WIDTH)
    request.require_reasoning, request.tokenizer = reasoning, TOKENIZER
    if grammars.process_req_with_grammar(request):
        while request not in grammars.get_ready_grammar_requests():
            pass
        leave_queue(request)
    return request


def leave_queue(request):
    grammar_manager.move(
        [request], grammar_manager.IndexedReqList(grammar_manager.ListKind.GRAMMAR, abort=print)
    )


def masked(requests, logits=None):
    logits = torch.zeros(len(requests), WIDTH) if logits is None else logits
    build_grammar_mask([r.grammar for r in requests], vocab_size=WIDTH, device="cpu").apply(logits)
    return logits


def worker_class():
    given = types.SimpleNamespace(speculative_algorithm="MASKD")
    return SpeculativeAlgorithm.NGRAM.create_worker(given)


def drafted(grammars, requests):
    """The tokens that a pass would get for each request: its last, and its draft."""
    worker = worker_class()(grammars.server_args, 0, 0, mock.Mock())
    worker.topk = 1
    tokens, _ = worker._prepare_draft_tokens(types.SimpleNamespace(reqs=requests))
    return tokens.reshape(len(requests), -1).tolist()


def commit(request, token):
    """In the order of SGLang's result processor."""
    if request.grammar is not None:
        Results._accept_grammar_tokens(None, request, token)
    request.output_ids.append(token)
    request.update_finish_state()
    if request.grammar is not None:
        request.grammar.finished = request.finished()


def generate(requests, seed=0):
    rng = torch.Generator().manual_seed(seed)
    while live := [r for r in requests if r.grammar is not None and not r.finished()]:
        logits = masked(requests, torch.rand(len(requests), WIDTH, generator=rng))
        for request, token in zip(requests, logits.argmax(1).tolist(), strict=True):
            if request in live:
                commit(request, token)
    return [TOKENIZER.decode(list(r.output_ids), skip_special_tokens=True) for r in requests]

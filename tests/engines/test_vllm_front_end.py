"""The hooks in the process that takes requests, around vLLM's engine core."""

from unittest import mock

import pytest
from cases import BEYOND_STOCK, REFUSED
from daemons import eventually
from vllm_core import INTERPRETED

# isort: split
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.parser import ParserManager

from maskd_client import _metrics
from maskd_client._api import compiling

pytest_plugins = ["vllm_core"]


def test_a_cache_salt_names_the_tenant_and_a_prefill_is_not_steered(start):
    engine = start(variables={"STEER": "true"})
    prompt, params = {"prompt": "x", "cache_salt": "secret"}, engine.params(max_tokens=1)
    with mock.patch.object(compiling, "run", wraps=compiling.run) as compiles:
        [result] = engine.llm.generate([prompt], params, use_tqdm=False)
    assert result.outputs[0].finish_reason == "length"
    [tenant] = {call.args[1].tenant for call in compiles.call_args_list}
    assert tenant.startswith("salt:")


@pytest.mark.skipif(INTERPRETED, reason="both versions are hooked alike")
def test_a_later_stock_engine_keeps_its_own_checks_and_parsers(start):
    def has_our_parser():
        return hasattr(ParserManager.get_parser("hermes", enable_auto_tools=True), "maskd")

    ours = start()
    assert has_our_parser()
    stock = start(scheduler_cls=None, structured_outputs_config={"backend": "xgrammar"})
    assert not has_our_parser()
    with pytest.raises(VLLMValidationError, match="not supported by xgrammar"):
        stock.generate(schema=BEYOND_STOCK[1])
    ours.llm.llm_engine.add_request("x", "x", ours.params(BEYOND_STOCK[1]))


def test_what_the_fallback_cannot_serve_may_be_tried_again(start):
    engine = start(variables={"FALLBACK": "true", "TARGET": "unix:nowhere"})
    with pytest.raises(GracefulHTTPError, match="not supported by xgrammar") as failure:
        engine.generate(schema=REFUSED)
    assert failure.value.http_status == 503


@pytest.mark.skipif(INTERPRETED, reason="test_vllm_migration.py has shadow mode on this version")
def test_shadow_mode_judges_what_follows_the_reasoning(start, monkeypatch):
    monkeypatch.setattr(_metrics, "is_shadow", False)
    engine = start(
        variables={"SHADOW": "true"}, structured_outputs_config={"reasoning_parser": "deepseek_r1"}
    )
    [one], [end] = map(engine.llm.get_tokenizer().encode, ("1", "</think>"))
    # xgrammar reads oneOf as anyOf.
    schemas = {"agreed": {"enum": [1, 2]}, "masked": {"oneOf": [{"const": 1}, {"enum": [1, 2]}]}}
    for verdict, schema in schemas.items():
        options = {"logit_bias": {end: 100, one: 50}, "extra_args": {"maskd_name": "one"}}
        [output], _ = engine.generate(["<think>"], schema=schema, max_tokens=2, **options)
        assert list(output.token_ids) == [end, one]
        reason = "value" * (verdict == "masked")
        key = _metrics.key("shadowed", verdict=verdict, reason=reason, schema="one")
        eventually(lambda key=key: _metrics.counts[key] == 1)

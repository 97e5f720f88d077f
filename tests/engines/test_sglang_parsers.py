"""Every tool parser of SGLang, from an HTTP request through maskd's grammar to the response."""

import asyncio
import contextlib
import copy
import json
import types
from unittest import mock

import parser_walks as walks
import pytest
import transformers
from parser_walks import NAMED, THOUGHT
from tool_templates.samples import TOOLS

# isort: split
import sglang_rig  # noqa: F401 (it loads the plug-in)
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context

import maskd_client as mc
from maskd_client.engines._serving import calls
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.sglang import _admission, _tool_calls

NOT_RUN = walks.documented("sglang", "not tested")


class Chat(OpenAIServingChat):
    def _resolve_chat_encoding_spec(self):
        """Some parsers bring a renderer of prompts that needs their model's own tokenizer."""


class Manager:
    """SGLang's tokenizer manager, which answers with a given text in place of a model's."""

    server_args, text, seed = None, "", None
    request_logger = types.SimpleNamespace(log_requests=False)
    model_config = types.SimpleNamespace(
        hf_config=transformers.LlamaConfig(architectures=["LlamaForCausalLM"]),
        is_multimodal=False,
        vocab_size=0,
        get_default_sampling_params=dict,
    )

    def __init__(self, tokenizer, **flags):
        self.tokenizer, self.config_value = tokenizer, (flags | {"grammar_backend": "maskd"}).get

    def create_abort_task(self, request):
        pass

    async def generate_request(self, request, raw_request):
        text, tokens = "", []
        for piece, added in walks.chunks(self.tokenizer, self.text, self.seed):
            text, tokens = text + piece, tokens + added
            if request.stream:
                yield self._output(text, tokens, None)
        yield self._output(text, tokens, {"type": "stop", "matched": 2})

    def _output(self, text, tokens, finish_reason):
        counts = {"prompt_tokens": 1, "completion_tokens": len(tokens), "weight_version": "1"}
        meta = {"id": "x", "finish_reason": finish_reason, **counts}
        return {"text": text, "output_ids": tokens, "meta_info": meta}


class Front:
    def __init__(self, service, name, **flags):
        self._service, self._name, self._flags = service, name, flags
        self._template = walks.template_of(f"sglang:{name}")
        self._tokenizer = walks.tokenizer_of(self._template)

    def shortfalls(self, shared):
        return walks.shortfalls(self, self._service.client, shared.encode, self._template)

    def admit(self, choice, reasons=False, **fields):
        name = self._name
        reasoner = name if name in ReasoningParser.DetectorMap else "deepseek-r1"
        reasoner = "inkling" if name == "inkling2" else reasoner
        flags = {"tool_call_parser": name, "reasoning_parser": reasoner if reasons else None}
        with mock.patch.object(_tool_calls, "Service", return_value=self._service):
            self._chat = Chat(Manager(self._tokenizer, **flags, **self._flags), TemplateManager())
        if choice == NAMED:
            choice = {"type": "function", "function": {"name": choice}}
        self._body = {
            "messages": [{"role": "user", "content": "Book it."}],
            "tools": TOOLS,
            "tool_choice": choice,
            # This parser's regex takes minutes on several long calls.
            "parallel_tool_calls": name != "pythonic",
            "chat_template_kwargs": {"enable_thinking": reasons, "thinking": reasons},
        } | fields
        params = self._chat._convert_to_internal_request(self._request())[0].sampling_params
        self._waits = not calls.includes_reasoning(params.get("structural_tag"))
        for kind in ("json_schema", "regex", "ebnf", "structural_tag"):
            if source := params.get(kind):
                options = self._service.options
                return _admission._spec(kind.removesuffix("_schema"), source, options)
        return None

    def read(self, text, seed):
        manager, reasoner = self._chat.tokenizer_manager, self._chat._reasoning_detector
        if reasoner is not None and self._waits:
            text = reasoner.think_start_token + THOUGHT + reasoner.think_end_token + text
        if self._name == "gpt-oss" and not text.endswith("|>"):
            # The server keeps this stop token in the text.
            text += "<|call|>"
        manager.text, manager.seed = text, seed
        return asyncio.run(self._calls(self._request(stream=seed is not None)))

    def _request(self, **fields):
        return ChatCompletionRequest.model_validate(copy.deepcopy(self._body) | fields)

    async def _calls(self, request):
        response = await self._chat.handle_request(request, None)
        if not request.stream:
            calls = response.choices[0].message.tool_calls or ()
            return [(call.function.name, call.function.arguments) for call in calls]
        events = [event[len("data: ") :] async for event in response.body_iterator]
        choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
        calls = [call for choice in choices for call in choice["delta"].get("tool_calls") or ()]
        return walks.joined(
            (call["index"], call["function"].get("name"), call["function"].get("arguments"))
            for call in calls
        )


@pytest.fixture(scope="module")
def tokenizer():
    return walks.shared_tokenizer()


@pytest.fixture(scope="module")
def service(daemon, tokenizer):
    connected = Service(
        Options(daemon.target, step_timeout=60, state_cache_bytes=0), tokenizer, len(tokenizer)
    )
    with (
        contextlib.closing(connected),
        get_context().override_server_args(grammar_backend="maskd"),
        mock.patch.dict("os.environ", MASKD_TARGET=daemon.target),
    ):
        yield connected


@pytest.mark.parametrize("name", sorted({*FunctionCallParser.ToolCallParserEnum} - NOT_RUN))
def test_a_parser_returns_valid_calls(service, tokenizer, name):
    found = Front(service, name).shortfalls(tokenizer)
    walks.assert_documented("sglang", name, found)


def test_auto_is_left_free_on_request_and_beside_a_format(service):
    front = Front(service, "qwen")
    assert isinstance(front.admit("auto"), mc.Tools)
    assert front.admit("auto", custom_params={"maskd_auto_tools": False}) is None
    assert isinstance(front.admit("auto", response_format={"type": "json_object"}), mc.JsonSchema)


def test_auto_is_served_where_sglang_refuses_every_grammar(service):
    assert Front(service, "qwen", speculative_algorithm="UNO").admit("auto") is None


def test_without_a_parser_forced_calls_are_plain_json(service):
    front = Front(service, None)
    assert (front.admit("auto"), front.admit("required").format) == (None, "plain_json")


def test_with_no_format_the_engines_tag_holds_the_arguments(service, caplog):
    parsers = FunctionCallParser.ToolCallParserEnum
    with mock.patch.dict(parsers, mine=parsers["hermes"]):
        front = Front(service, "mine")
        for choice, count in {"auto": len(TOOLS), NAMED: 1}.items():
            structures = json.loads(front.admit(choice).spec)["structures"]
            assert [bool(each["schema"]) for each in structures] == [True] * count
    assert "no format for the tool parser mine" in caplog.text

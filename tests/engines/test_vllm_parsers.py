"""Every tool parser of vLLM, from an HTTP request through maskd's grammar to the parsed calls."""

import contextlib
import copy
import json
import types
from dataclasses import replace
from importlib import resources

import parser_walks as walks
import pytest
import tiktoken
import transformers
from parser_walks import NAMED, THOUGHT
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tool_templates import TEMPLATES
from tool_templates.samples import CALLS, TOOLS

# isort: split
import vllm_core  # noqa: F401 (it chooses vLLM's platform)

# isort: split
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import ergo
from vllm.tool_parsers import ToolParserManager

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._api.vocabulary import read_vocabulary
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.tokenizers import as_vocabulary
from maskd_client.engines.vllm import _requests, _tool_calls

UNCONSTRAINED = "unconstrained:tool_parser"
# Elsewhere a parser is paired with the reasoning parser of its name. Four of those need their own
# model's tokenizer, or prose for markers.
REASONERS = dict.fromkeys(["granite", "hunyuan_a13b", "olmo3", "poolside_v1"], "deepseek_r1")
REASONERS |= {"openai": "openai_gptoss", "musespark": "muse"}
NOT_RUN = walks.documented("vllm", "not tested")
COHERE = types.SimpleNamespace(
    architecture="Cohere2ForCausalLM", hf_text_config=transformers.Cohere2Config(), hf_overrides={}
)
MESSAGES = [{"role": "user", "content": "Book it."}]


def chat(choice, tools=TOOLS, **fields):
    if choice == NAMED:
        choice = {"type": "function", "function": {"name": choice}}
    body = {"messages": MESSAGES, "tools": copy.deepcopy(tools), "tool_choice": choice}
    return ChatCompletionRequest.model_validate(body | fields)


def responses(choice, tools=TOOLS, **fields):
    flat = [
        {"type": "function", **copy.deepcopy(t["function"])} if "function" in t else t
        for t in tools
    ]
    choice = {"type": "function", "name": choice} if choice == NAMED else choice
    body = {"input": "Book it.", "tools": flat, "tool_choice": choice}
    return ResponsesRequest.model_validate(body | fields)


def messages(choice):
    functions = [copy.deepcopy(tool["function"]) for tool in TOOLS]
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    kind = {"auto": "auto", "required": "any"}.get(choice)
    choice = {"type": kind} if kind else {"type": "tool", "name": choice}
    body = {"model": "m", "max_tokens": 9, "messages": MESSAGES, "tools": tools}
    request = AnthropicMessagesRequest.model_validate(body | {"tool_choice": choice})
    return AnthropicServingMessages.to_chat_completion_request(request)


class Front:
    """What vLLM's API server does with its parser, before and after the engine runs."""

    def __init__(self, service, name, api=chat, template=None):
        self._service, self._name, self._api = service, name, api
        self._template = template or walks.template_of(f"{name}*")
        self._tokenizer = tokenizer = walks.tokenizer_of(self._template)
        if name == "ergo":
            tokenizer.add_tokens(list(ergo.CONTROL_PIECES), special_tokens=True)
            tokenizer.control_ids = {t: tokenizer.encode(t)[0] for t in ergo.CONTROL_PIECES}
        if name == "hy_v3":
            tokenizer.init_kwargs["token_suffix"] = walks.HUNYUAN
        self._parsers = _tool_calls.Parsers(service, contextlib.nullcontext)

    def admit(self, choice, reasons=False, **fields):
        name, is_harmony = self._name, self._name == "openai"
        has_own = name in ReasoningParserManager.list_registered()
        reasoner = REASONERS.get(name, name if has_own else "deepseek_r1")
        stock = ParserManager.get_parser(name, reasoner if reasons else None, True, "m", is_harmony)
        self._kind = self._parsers.extend(stock, name)
        self.request = self._api(choice, **fields)
        self.request = self._parser().adjust_request(self.request)
        given = self.request.to_sampling_params(9, {}).structured_outputs
        return given and _requests._spec(given, False, self._service.options)

    def read(self, text, seed):
        parser, tokenizer, prompt = self._parser(), self._tokenizer, []
        if self._name == "openai":
            tokenizer = _harmony()
        elif (reasoner := parser.reasoning_parser) and not self.request._grammar_from_parser:
            prompt = tokenizer.encode(reasoner.reasoning_start_str or "<think>")
            text = THOUGHT + (reasoner.reasoning_end_str or "</think>") + text
        if seed is None:
            parser.set_prompt_token_ids(prompt)
            calls = parser.parse(text, self.request, True, tokenizer.encode(text))[2]
            return [(call.name, call.arguments) for call in calls or ()]
        # The stop token comes in a piece of its own, without text.
        pieces = [*walks.chunks(tokenizer, text, seed), ("", [])]
        deltas = [
            parser.parse_delta(*piece, self.request, prompt, finished=piece is pieces[-1])
            for piece in pieces
        ]
        calls = [call for delta in deltas if delta for call in delta.tool_calls if call.function]
        return walks.joined((c.index, c.function.name, c.function.arguments) for c in calls)

    def shortfalls(self, shared):
        return walks.shortfalls(self, self._service.client, shared.encode, self._template)

    def _parser(self):
        thinks = self._kind.reasoning_parser_cls is not None
        options = {"enable_thinking": thinks, "thinking": thinks}
        options |= {"reasoning_effort": "high"} if thinks else {}
        model = COHERE if self._name.startswith("cohere") else None
        tools = self.request.tools
        return self._kind(self._tokenizer, tools, chat_template_kwargs=options, model_config=model)


def _harmony():
    """Its parser reads the ids of the model's own tokenizer."""
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    encoding = get_encoding()
    return types.SimpleNamespace(
        encode=lambda text, **_: encoding.encode(text, allowed_special="all"),
        decode=encoding.decode,
    )


@contextlib.contextmanager
def serving(target, tokenizer):
    service = Service(
        Options(target, step_timeout=60, state_cache_bytes=0), tokenizer, len(tokenizer)
    )
    with contextlib.closing(service):
        yield service


@pytest.fixture(scope="module")
def tokenizer():
    return walks.shared_tokenizer()


@pytest.fixture(scope="module")
def service(daemon, tokenizer):
    with serving(daemon.target, tokenizer) as connected:
        yield connected


@pytest.mark.parametrize("name", sorted({*ToolParserManager.list_registered()} - NOT_RUN))
def test_a_parser_returns_valid_calls(service, tokenizer, name):
    found = Front(service, name).shortfalls(tokenizer)
    walks.assert_documented("vllm", name, found)


def takes(service, tokenizer, spec, text):
    with service.client.open(service.client.compile(spec)) as seq:
        with contextlib.suppress(mc.TokenRejected):
            seq.accept([*tokenizer.encode(text), tokenizer.eos_token_id])
        service.client.step([seq]).wait()
        return seq.error is None


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("api", [responses, messages])
@pytest.mark.parametrize("name", ["hermes", "pythonic", "mistral", "gemma4"])
def test_the_other_apis_return_valid_calls(service, tokenizer, name, api):
    found = Front(service, name, api).shortfalls(tokenizer)
    walks.assert_documented("vllm", name, found)


def test_mistrals_older_tokenizers_keep_their_arguments(daemon):
    tokenizer = walks.make_tokenizer("[TOOL_CALLS]")
    [template] = [t for t in TEMPLATES if "mistral*" in t.names and "[ARGS]" not in t.write(CALLS)]
    with serving(daemon.target, tokenizer) as service:
        assert not Front(service, "mistral", template=template).shortfalls(tokenizer)


def test_prose_is_free_and_a_call_that_begins_is_valid(service, tokenizer):
    spec = Front(service, "hermes").admit("auto", tools=TOOLS + TOOLS[:1])
    for text, is_taken in {
        "<think>Well?</think> Just prose.": True,
        f"One moment.\n{call('resize', width=1)}\n{call('ping')}": True,
        call("resize", width="1"): False,
        call("absent"): False,
    }.items():
        assert takes(service, tokenizer, spec, text) == is_taken, text


def test_a_tool_that_cannot_be_read_fails_no_request(service, tokenizer):
    odd = {"name": "odd-one", "parameters": {"properties": {"a": {"$ref": "#/$defs/absent"}}}}
    tools = [*TOOLS, {"type": "function", "function": odd}]
    for name, choice, text in [
        ("hermes", "auto", call("ping")),
        ("pythonic", "auto", "[ping()]"),
        ("pythonic", "required", '[{"name": "ping", "parameters": {}}]'),
    ]:
        spec = Front(service, name).admit(choice, tools=tools)
        assert takes(service, tokenizer, spec, text)


@pytest.mark.parametrize("api", [chat, responses])
def test_beside_a_response_format_the_output_is_calls_or_the_answer(service, tokenizer, api):
    answer = {"name": "x", "schema": {"const": 7}}
    fields = {"response_format": {"type": "json_schema", "json_schema": answer}}
    if api is responses:
        fields = {"text": {"format": {"type": "json_schema", **answer}}}
    spec = Front(service, "hermes", api).admit("auto", **fields)
    for text, is_taken in {call("ping"): True, "7": True, "8": False}.items():
        assert takes(service, tokenizer, spec, text) == is_taken


def test_the_responses_apis_other_kinds_of_tool(service, tokenizer):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
    inner = {"type": "function", "name": "ping", "parameters": {"type": "object"}}
    tools = [
        {"type": "custom", "name": "dial", "format": grammar},
        {"type": "namespace", "name": "net", "description": "", "tools": [inner]},
        {"type": "web_search_preview"},
    ]
    spec = Front(service, "hermes", responses).admit("auto", tools=tools)
    texts = [call("dial", input="12"), call("net__ping"), call("dial", input="x")]
    assert [takes(service, tokenizer, spec, text) for text in texts] == [True, True, False]
    # Harmony can call its browser, and only vLLM's own tag allows that.
    spec = Front(service, "openai", responses).admit("auto", tools=tools[::2])
    assert isinstance(spec, mc.StructuralTag)


def test_a_request_may_be_adjusted_again(service):
    front = Front(service, "hermes", responses)
    front.admit("auto")
    first = front.request.structured_outputs
    assert front._parser().adjust_request(front.request).structured_outputs == first


def test_the_operator_or_a_request_leaves_auto_free(service, monkeypatch):
    front = Front(service, "hermes")
    assert front.admit("auto", vllm_xargs={"maskd_auto_tools": 0}) is None
    monkeypatch.setattr(service, "options", replace(service.options, auto_tools=False))
    assert front.admit("auto") is None
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert isinstance(front.admit("auto", tools=strict), mc.Tools)
    assert isinstance(front.admit("required"), mc.Tools)


def test_an_operators_own_parser_is_reported_once_and_counted(service, caplog):
    ToolParserManager.register_module("mine", module=ToolParserManager.get_tool_parser("pythonic"))
    front, before = Front(service, "mine"), _metrics.counts[UNCONSTRAINED]
    assert [front.admit("auto"), front.admit("auto")] == [None, None]
    assert front.admit("required").format == "plain_json"
    assert _metrics.counts[UNCONSTRAINED] == before + 2
    assert caplog.text.count("no format for the tool parser mine") == 1


def _assert_spans_are_the_tokenizers_own(target, tokenizer, encode):
    text = '{"größe_in_cm": "It\'s 1024 日本語  sizes"}'
    service = Service(Options(target), tokenizer, len(tokenizer.get_vocab()))
    with contextlib.closing(service):
        grammar = service.client.compile(mc.Choice([text]))
        with service.client.open(grammar) as seq:
            assert service.client.step([seq]).forced() == [encode(text)]


def test_a_tiktoken_file_gives_spans(daemon, tokenizer):
    """As Kimi's and Qwen's tokenizer classes hold one."""
    pieces = [piece for piece in read_vocabulary(tokenizer).tokens[17:] if piece[:2] != b"<|"]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(pieces))}
    added = {"<|end|>": len(ranks), "<|think|>": len(ranks) + 1}
    pattern = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"
    model = tiktoken.Encoding("x", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
    entries = {n: transformers.AddedToken(t, special=t == "<|end|>") for t, n in added.items()}
    slow = types.SimpleNamespace(
        model=model,
        added_tokens_decoder=entries,
        eos_token_id=len(ranks),
        get_vocab=(ranks | added).copy,
    )
    assert as_vocabulary(slow).special_tokens == [len(ranks)]
    _assert_spans_are_the_tokenizers_own(daemon.target, slow, model.encode)


def test_ergos_sentencepiece_file_gives_spans(daemon, tmp_path):
    given = resources.files("mistral_common") / "data/tokenizer.model.v1"
    model = ModelProto.FromString(given.read_bytes())
    model.normalizer_spec.add_dummy_prefix = False
    for piece in ergo.CONTROL_PIECES:
        model.pieces.add(piece=piece, type="CONTROL")
    (tmp_path / ergo.TOKENIZER_FILE).write_bytes(model.SerializeToString())
    tokenizer = ergo.ErgoTokenizer.from_pretrained(tmp_path)
    _assert_spans_are_the_tokenizers_own(daemon.target, tokenizer, tokenizer.encode)

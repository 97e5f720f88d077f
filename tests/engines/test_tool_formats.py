"""Tool calls against the engines' own parsers: what the masks allow is read back as valid calls."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers
from cases import agent_tools
from cohere_melody import PyFilter, PyFilterOptions
from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.entrypoints.openai.serving_ergo import ErgoOutputParser
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.tokenizer.ergo_tokenizer import ErgoControlProtocol
from tool_templates import TEMPLATES
from tool_templates.samples import CALLS, SCHEMAS, TOOLS
from tool_templates.tokenizer import STOP, small_tokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.parser_manager import ParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers import structural_tag_registry as registry

import maskd_client as mc

WALKS = 2
# Tokens that tempt a parser to end a value early, to begin a call, or to read another type.
TRAPS = [
    *("</parameter>", "< /parameter\n>", "<parameter=width>", '<parameter name="width">', "\n\n"),
    *("</function>", "<function=ping>", "</invoke>", '<invoke name="ping">', "<tool_call>"),
    *(
        "</tool_call>",
        '{"name": ',
        '{ "name":"ping","parameters":{"a":1}}',
        "width",
        "null",
        "true",
    ),
    *("7 ", "1_0", "[1]", '{"a": 1}', '"x"', "-0", "<<", '"}'),
    *("'", "\\'", "\\/", "\\ud83d", "\u2028", "from=", "pong()", "[pong()]", "```", "True"),
    *("\t ", "12", "None", "&quot;", "]]>", "\r\n", "<think>", "</think>", "'a'", "1, 2"),
]
SGLANG = "sglang:"
GUESSING = {SGLANG + name for name in ("k2_horizon", "poolside_v1", "xing4_0")}
LIKE_GLM = {SGLANG + name for name in ("glm", "glm47", "flint", "ling3", "iquest_q1")}
# The manual gives the reasons.
WITHOUT_FORMAT = {"beam", "hf", "phi4_mini_json", "sglang:beam", "sglang:response_template"}


def parsers_of(template):
    """vLLM's, and then SGLang's."""
    names = template.names.split()
    of_vllm = [name[:-1] for name in names if name.endswith("*")]
    of_vllm += [name for name in names if name in ("k2_horizon_json", "cohere")]
    return of_vllm, [name for name in names if name.startswith(SGLANG)]


CASES = [
    pytest.param(template, names, id=names[0])
    for template in TEMPLATES
    for names in parsers_of(template)
    if names
]


class Rig:
    def __init__(self, template):
        # Each tag of a call is a token too, so that a walk often tries one out of place.
        tags = re.findall(r"<[^<>]+>", template.write(CALLS))
        special = template.special_tokens.split()
        plain = [tag for tag in tags if not any(token in tag for token in special)]
        traps, suffix = {*TRAPS, *plain} - {*special}, ""
        if found := re.search(r"<tool_calls(:\w+)>", template.special_tokens):
            # Hunyuan's parsers take their suffix from any token like these.
            traps, suffix = traps - {"<tool_call>", "<think>"}, found[1]
        self.tokenizer, self.vocabulary = small_tokenizer(special, sorted(traps))
        self._wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, eos_token=STOP, token_suffix=suffix
        )

    def parse(self, name, text):
        """The calls that this parser finds, each as its name and its arguments."""
        if name.startswith(SGLANG):
            calls = self._by_sglang(name.removeprefix(SGLANG).removesuffix("_json"), text)
        else:
            calls = [(call.name, call.arguments) for call in self._by_vllm(name, text) or []]
        # Cohere's parser returns no text for an empty object.
        empty = "{}" if name.startswith("cohere_command") else ""
        return [(tool, json.loads(arguments or empty)) for tool, arguments in calls]

    def _by_vllm(self, name, text):
        request = ChatCompletionRequest(model="m", messages=[], tools=TOOLS, tool_choice="auto")
        if name == "k2_horizon_json":
            name, request.chat_template_kwargs = "k2_horizon", {"tool_call_format": "json"}
        if name.startswith("cohere"):
            # The grammar begins after the reasoning that these prompts open.
            text = text if "_THINKING|>" in text else f"<|START_THINKING|><|END_THINKING|>{text}"
        if name == "cohere":
            # vLLM has no name for this preset of Cohere's own parser.
            return PyFilter(PyFilterOptions().cmd5()).process_full_text(text).tool_calls
        if name == "openai" or name.startswith("cohere"):
            # Harmony's parser reads the ids of the model's own tokenizer.
            tokens = get_encoding().encode(text, allowed_special="all") if name == "openai" else ()
            kind = ParserManager.get_parser(name, None, True, is_harmony=name == "openai")
            parser = kind(self._wrapped, request.tools)
            return parser.parse(text, request, model_output_token_ids=tokens)[2]
        parser = ToolParserManager.get_tool_parser(name)(self._wrapped, request.tools)
        return [call.function for call in parser.extract_tool_calls(text, request).tool_calls]

    def _by_sglang(self, name, text):
        if name == "gpt-oss" and not text.endswith("|>"):
            # The server keeps this stop token in the text.
            text += "<|call|>"
        if name == "ergo":
            return self._by_sglangs_ergo(text)
        parser = FunctionCallParser([Tool(**tool) for tool in TOOLS], name, self._wrapped)
        return [(call.name, call.parameters) for call in parser.parse_non_stream(text)[1]]

    def _by_sglangs_ergo(self, text):
        """Its parser reads token ids."""
        roles = (
            "open",
            "reasoning_open",
            "reasoning_close",
            "function_open",
            "function_close",
            "close",
        )
        ids = {f"{r}_id": self.tokenizer.token_to_id(f"<ctrl{n}>") for n, r in enumerate(roles)}
        self._wrapped.control_protocol = ErgoControlProtocol(**ids)
        parser = ErgoOutputParser(self._wrapped, starts_in_reasoning=False, parse_tool_calls=True)
        found = parser.finish(self.tokenizer.encode(text).ids)
        return [(call.name, call.arguments) for call in found.tool_calls]


def typed_part(name, arguments):
    """Without the values whose types this parser does not look up, whatever is written."""
    if name in ("gemma4", "sglang:minimax-m3") and isinstance(arguments.get("cc"), list):
        # Inside a branch of `anyOf`.
        return arguments | {"cc": "any"}
    if name in GUESSING and "owner" in arguments:
        # A string or null.
        return arguments | {"owner": None}
    if name in GUESSING | LIKE_GLM and "width" in arguments:
        # Under undeclared keys.
        return {"width": arguments["width"]}
    return arguments


def walk(client, grammar, seed, begun=(), room=0):
    """The budget brings it to an end."""
    rng, spelled = random.Random(seed), client.vocabulary.tokens
    budget = room or grammar.min_tokens + rng.choice([60, 120, 300])
    with client.open(grammar, max_tokens=budget) as seq:
        seq.accept(begun)
        while not seq.finished:
            row = client.step([seq], jump=True).bitmask()[0]
            allowed = np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()
            going_on = [token for token in allowed if token not in client.stop_tokens]
            long = [token for token in going_on if len(spelled[token]) > 1]
            marks = [token for token in going_on if spelled[token] in b'"<\n,]}1']
            seq.accept(
                [rng.choice(rng.choice([long, long, marks, going_on]) or going_on or allowed)]
            )
        assert seq.error is None
        return client.vocabulary.decode(seq.tokens[:-1]).decode()


@pytest.mark.parametrize(("template", "names"), CASES)
def test_the_parsers_read_the_template_and_every_walk(daemon, template, names):
    """The names of one template are one format to maskd, so its walks serve them all."""
    rig, calls = Rig(template), template.calls
    walks, called, tools = [], set(), TOOLS
    if is_slow := names == ["sglang:pythonic"]:
        # Its regex takes time that is exponential in the number of arguments.
        tools, calls = TOOLS[1::2], calls[1:2]
    with mc.connect(daemon.target, rig.vocabulary, state_cache_bytes=0) as client:
        for choice, count in (("none", 1), ("auto", WALKS), ("required", WALKS)):
            spec = mc.Tools(tools, choice, format=names[0], parallel_tool_calls=not is_slow)
            grammar = client.compile(spec, steerable=True)
            walks += [(choice, walk(client, grammar, seed)) for seed in range(count)]
        # So few walks might never get to the tools that have many arguments.
        for seed, (tool, arguments) in enumerate(CALLS[is_slow:]):
            begun = rig.tokenizer.encode(
                template.write([(tool, {})]).rpartition(tool)[0] + tool
            ).ids
            room = len(begun) + len(rig.tokenizer.encode(template.write([(tool, arguments)])).ids)
            walks.append(("required", walk(client, grammar, seed, begun, room + 9)))
    for name in names:
        assert rig.parse(name, template.write(calls)) == calls
        for choice, text in walks:
            found = rig.parse(name, text)
            assert choice == "auto" or bool(found) == (choice == "required"), (name, text)
            for tool, arguments in found:
                validator = jsonschema.Draft202012Validator(
                    SCHEMAS[tool], format_checker=jsonschema.FormatChecker()
                )
                assert validator.is_valid(typed_part(name, arguments)), (name, arguments, text)
                called.add(tool)
    assert len(called) >= 2


def test_every_parser_of_both_engines_has_a_format_or_is_known_to_have_none():
    registered = {*ToolParserManager.list_registered()}
    registered |= {SGLANG + name for name in FunctionCallParser.ToolCallParserEnum}
    covered = {name for template in TEMPLATES for names in parsers_of(template) for name in names}
    assert registered - covered == WITHOUT_FORMAT


@pytest.fixture(scope="module")
def plain_client(daemon):
    with mc.connect(daemon.target, small_tokenizer([], [])[1]) as connected:
        yield connected


# Ergo's tag names tokens of its own tokenizer.
@pytest.mark.parametrize("model", sorted(registry.SUPPORTED_STRUCTURAL_TAG_MODELS - {"ergo"}))
def test_the_tags_that_vllm_itself_builds_are_served(plain_client, model):
    request = ChatCompletionRequest(model="m", messages=[], tools=agent_tools(30))
    for choice in ("auto", "required"):
        strict = registry.ToolStrictLevel.PARAMETER
        tag = registry.get_model_structural_tag(model, request.tools, choice, False, "", strict)
        grammar = plain_client.compile(mc.StructuralTag(tag, best_effort=True, key_order="any"))
        with plain_client.open(grammar) as seq:
            plain_client.step([seq], jump=True).wait()
            assert seq.error is None
        # Its tag repeats a part for each argument, where `uniqueItems` is left to the end.
        assert grammar.exact or model == "kimi_k3"

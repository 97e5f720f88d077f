"""Tool calls against vLLM's own parsers: what the masks allow is read back as valid arguments."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers
from cases import agent_tools
from tool_templates import CALLS, SCHEMAS, STOP, TEMPLATES, TOOLS, small_tokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers import structural_tag_registry as registry

import maskd_client as mc

WALKS = 18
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
]
CASES = [
    pytest.param(template, names, id=names[0])
    for template in TEMPLATES
    if (names := [name[:-1] for name in template.names.split() if name.endswith("*")])
]


class Rig:
    def __init__(self, template):
        # Each tag of a call is a token too, so that a walk often tries one out of place.
        tags = re.findall(r"<[^<>]+>", template.write(CALLS))
        special = template.special_tokens.split()
        plain = [tag for tag in tags if not any(token in tag for token in special)]
        self.tokenizer, self.vocabulary = small_tokenizer(
            special, sorted({*TRAPS, *plain} - {*special})
        )
        self._wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, eos_token=STOP
        )

    def parse(self, name, text):
        """The calls that this parser of vLLM finds, each as its name and its arguments."""
        request = ChatCompletionRequest(model="m", messages=[], tools=TOOLS, tool_choice="auto")
        parser = ToolParserManager.get_tool_parser(name)
        if name == "openai":
            calls = self._parse_harmony(text, parser, request)
        else:
            found = parser(self._wrapped, request.tools).extract_tool_calls(text, request)
            calls = [call.function for call in found.tool_calls]
        return [(call.name, json.loads(call.arguments)) for call in calls]

    def _parse_harmony(self, text, tool_parser, request):
        """Its parser reads the ids of the model's own tokenizer."""
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
        from vllm.parser.harmony import HarmonyParser

        tokens = get_encoding().encode(text, allowed_special="all")
        kind = type("Parser", (HarmonyParser,), {"tool_parser_cls": tool_parser})
        parser = kind(self._wrapped, request.tools)
        return parser.parse(text, request, model_output_token_ids=tokens)[2] or []


def walk(client, grammar, seed):
    """The budget brings it to an end."""
    rng, spelled = random.Random(seed), client.vocabulary.tokens
    with client.open(grammar, max_tokens=grammar.min_tokens + rng.choice([60, 150, 400])) as seq:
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
    rig, calls = Rig(template), CALLS[: template.most_calls]
    walks, called = [], set()
    with mc.connect(daemon.target, rig.vocabulary, state_cache_bytes=0) as client:
        for choice, count in (("required", WALKS), ("auto", WALKS // 2), ("none", WALKS // 6)):
            grammar = client.compile(mc.Tools(TOOLS, choice, format=names[0]), steerable=True)
            walks += [(choice, walk(client, grammar, seed)) for seed in range(count)]
    for name in names:
        assert rig.parse(name, template.write(calls)) == calls
        for choice, text in walks:
            found = rig.parse(name, text)
            assert choice == "auto" or bool(found) == (choice == "required"), (name, text)
            for tool, arguments in found:
                validator = jsonschema.Draft202012Validator(
                    SCHEMAS[tool], format_checker=jsonschema.FormatChecker()
                )
                assert validator.is_valid(arguments), (name, arguments, text)
                called.add(tool)
    assert len(called) >= 3


@pytest.fixture(scope="module")
def plain_client(daemon):
    with mc.connect(daemon.target, small_tokenizer([], [])[1]) as connected:
        yield connected


@pytest.mark.parametrize("model", sorted(registry.SUPPORTED_STRUCTURAL_TAG_MODELS))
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

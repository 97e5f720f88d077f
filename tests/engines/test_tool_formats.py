"""Tool calls against vLLM's own parsers: what the masks allow is read back as valid arguments."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers
from tool_templates import CALLS, SCHEMAS, STOP, TEMPLATES, TOOLS, small_tokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager

import maskd_client as mc

WALKS = 24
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
]
CASES = [
    pytest.param(template, name[:-1], id=name[:-1])
    for template in TEMPLATES
    for name in template.names.split()
    if name.endswith("*")
]


class Rig:
    def __init__(self, template, name):
        self.name = name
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

    def parse(self, text):
        """The calls that vLLM finds, each as its name and its arguments."""
        request = ChatCompletionRequest(model="m", messages=[], tools=TOOLS, tool_choice="auto")
        parser = ToolParserManager.get_tool_parser(self.name)
        if self.name == "openai":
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


@pytest.mark.parametrize(("template", "name"), CASES)
def test_the_parser_reads_the_template_and_every_walk(daemon, template, name):
    if name not in ToolParserManager.list_registered():
        pytest.skip("this release of vLLM has no such parser")
    rig, calls = Rig(template, name), CALLS[: template.most_calls]
    assert rig.parse(template.write(calls)) == calls
    called = set()
    with mc.connect(daemon.target, rig.vocabulary) as client:
        for choice, walks in (("required", WALKS), ("auto", WALKS // 2), ("none", WALKS // 6)):
            grammar = client.compile(mc.Tools(TOOLS, choice, format=name), steerable=True)
            for seed in range(walks):
                text = walk(client, grammar, seed)
                found = rig.parse(text)
                assert choice == "auto" or bool(found) == (choice == "required"), text
                for tool, arguments in found:
                    validator = jsonschema.Draft202012Validator(
                        SCHEMAS[tool], format_checker=jsonschema.FormatChecker()
                    )
                    assert validator.is_valid(arguments), (arguments, text)
                    called.add(tool)
    assert len(called) >= 3

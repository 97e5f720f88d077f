"""A request's way through an engine's front end, with a seeded walk in the place of a model.

Parsers that fall short are listed in docs/engines.md, and the tests hold that table to the facts.
"""

import functools
import itertools
import json
import random
import re

import jsonschema
import numpy as np
import tokenizers
import transformers
from cases import MODEL, ROOT
from tool_templates import TEMPLATES
from tool_templates.samples import CALLS, SCHEMAS

import maskd_client as mc

NAMED = "book_trip"
CHOICES = ("auto", "required", NAMED)
THOUGHT = "Let me see."
HUNYUAN = ":6124c78e"
_WORDS = 600
# What reasoning parsers look up in the vocabulary.
_THINKING = {
    "": "<think> </think>",
    "cohere": "<|START_THINKING|> <|END_THINKING|> <|CHATBOT_TOKEN|>",
    "gemma4": "<|channel> <channel|>",
    "hy_v": f"<think{HUNYUAN}> </think{HUNYUAN}>",
    "k2_horizon": "<ifm|think> </ifm|think>",
    "minimax_m3": "<mm:think> </mm:think>",
    "mistral": "[THINK] [/THINK]",
    "seed_oss": "<seed:think> </seed:think>",
}


@functools.cache
def _small():
    """The test model's commonest tokens."""
    whole = transformers.AutoTokenizer.from_pretrained(MODEL)
    described = json.loads(whole.backend_tokenizer.to_str())
    model = described["model"]
    vocab = {text: token for text, token in model["vocab"].items() if token < _WORDS}
    for letter in sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()):
        vocab.setdefault(letter, len(vocab))
    model["vocab"] = vocab
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in vocab]
    return json.dumps(described), whole.eos_token, whole.chat_template


def make_tokenizer(special):
    described, eos, template = _small()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(described),
        eos_token=eos,
        chat_template=template,
    )
    tokenizer.add_tokens(special.split(), special_tokens=True)
    return tokenizer


def tokenizer_of(template):
    """For a family's parsers, which look their markers up."""
    names, special = (template.names, template.special_tokens) if template else ("", "")
    thinking = [markers for family, markers in _THINKING.items() if family in names][-1]
    return make_tokenizer(f"{special} {thinking}")


def shared_tokenizer():
    """Each tokenizer costs the daemon its own processes, so the walks share one.

    They spell markers as text. Only Hunyuan's grammar has to find its own in the vocabulary.
    """
    return make_tokenizer(template_of("hy_v3*").special_tokens)


def template_of(name):
    return next((each for each in TEMPLATES if name in each.names.split()), None)


@functools.cache
def walk(client, grammar, seed, start):
    """The text of a random output that begins with `start`, and ends by its budget."""
    rng, spelled = random.Random(seed), client.vocabulary.tokens
    budget = grammar.min_tokens and grammar.min_tokens + (len(start) + 170 if start else 30)
    with client.open(grammar, max_tokens=budget) as seq:
        seq.accept(start)
        while not seq.finished and seq.error is None and len(seq.tokens) < 400:
            row = client.step([seq], jump=True).bitmask()[0]
            allowed = np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()
            ends = [token for token in allowed if spelled[token][:1] in b'"<]})1']
            stops = [token for token in allowed if token in client.stop_tokens]
            seq.accept([rng.choice(rng.choice([allowed, ends, ends, stops]) or allowed)])
        # These fail their request: what only the final validation catches, and a state from which
        # the daemon cannot steer, as in some of `dots`.
        is_explained = isinstance(seq.error, mc.ValidationFailed) or "to steer" in str(seq.error)
        assert seq.error is None or is_explained, seq.error
        is_served = seq.finished and seq.error is None
        return client.vocabulary.decode(seq.tokens[:-1]).decode() if is_served else None


def chunks(tokenizer, text, seed):
    """The text and the tokens of each piece of a stream. Spans and drafts make long pieces."""
    rng, tokens = random.Random(seed), tokenizer.encode(text, add_special_tokens=False)
    start = end = sent = 0
    while end < len(tokens):
        end += rng.choice([1, 1, 3, 9]) if seed else 1
        so_far = tokenizer.decode(tokens[:end])
        if not so_far.endswith("\ufffd") or end >= len(tokens):
            yield so_far[sent:], tokens[start:end]
            start, sent = end, len(so_far)


def joined(deltas):
    """Calls from the index, the name and the part of the arguments in each piece of a stream."""
    calls = {}
    for index, name, arguments in deltas:
        before = calls.get(index, ("", ""))
        calls[index] = before[0] or name or "", before[1] + (arguments or "")
    return list(calls.values())


def _are_valid(calls, choice):
    try:
        for name, arguments in calls:
            schema, formats = SCHEMAS[name], jsonschema.FormatChecker()
            jsonschema.Draft202012Validator(schema, format_checker=formats).validate(
                json.loads(arguments)
            )
    except (KeyError, ValueError, jsonschema.ValidationError):
        return False
    return bool(calls) and (choice != NAMED or {name for name, _ in calls} == {NAMED})


def shortfalls(front, client, encode, template):
    """Maps each way in which a parser falls short to an example.

    `front.admit` takes an HTTP request to the grammar that it gets, and `front.read` gives the
    calls that its response would have.
    """
    found = {}
    for number, (choice, reasons) in enumerate(itertools.product(CHOICES, [False, True])):
        if (spec := front.admit(choice, reasons)) is None:
            found["unconstrained"] = choice
            continue
        grammar, starts = client.compile(spec, steerable=True), [(), ()]
        if choice == "auto":
            # A walk has to be led into a call, as far as its first key.
            texts = [template.write([call]).partition(next(iter(call[1])))[0] for call in CALLS[:2]]
            starts = [tuple(encode(text)) for text in texts]
        walks = [walk(client, grammar, seed, start) for seed, start in enumerate(starts)]
        assert any(walks), choice
        for text in filter(None, walks):
            for fault, seed in {"whole": None, "streamed": 0, "spans": 1 + number}.items():
                if not _are_valid(calls := front.read(text, seed), choice):
                    found.setdefault(fault, (choice, reasons, text, calls))
                    break
    return found


def documented(engine, shortfall):
    """The parsers that the manual lists for an engine, in the row of its table with this text."""
    rows = (ROOT / "docs/engines.md").read_text().splitlines()
    [row] = [row for row in rows if row.startswith("|") and shortfall in row]
    return set(re.findall(r"`([^`]+)`", row.split("|")[{"vllm": 2, "sglang": 3}[engine]]))


def assert_documented(engine, name, found):
    """A parser that misreads some calls need not misread those of these walks."""
    assert ("unconstrained" in found) == (name in documented(engine, "no constraint under"))
    assert found.pop("unconstrained", "auto") == "auto"
    rows = {"whole": "in a whole response", "streamed": "in a stream", "spans": "in a stream"}
    unlisted = {f: found[f] for f in found if name not in documented(engine, rows[f])}
    assert not unlisted, json.dumps(unlisted, ensure_ascii=False)

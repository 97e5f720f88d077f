"""Seeded damage to schemas and to protocol messages. Each function returns what came of it."""

import contextlib
import json
import random
from collections import Counter

import grpc
from support import NON_ASCII, PERSON

import maskd_client as mc
from maskd._walks import Walker
from maskd_client._wire.proto import maskd_pb2 as pb

KEYWORDS = ["type", "properties", "required", "items", "prefixItems", "enum", "const", "pattern"]
KEYWORDS += ["allOf", "anyOf", "oneOf", "not", "if", "then", "else", "format", "multipleOf"]
KEYWORDS += ["$ref", "$defs", "$id", "$anchor", "$schema", "uniqueItems", "contains"]
KEYWORDS += [bound + of for bound in ("min", "max") for of in ("imum", "Length", "Items")]
KEYWORDS += [which + "Properties" for which in ("additional", "pattern", "min", "unevaluated")]
KEYWORDS += ["propertyNames", "dependentRequired", "dependencies", "dependentSchemas"]
ODD = [
    None,
    True,
    False,
    0,
    -1,
    2,
    1.5,
    1e308,
    2**70,
    "",
    "#",
    "#/x",
    "(",
    "a{99999}",
    "\0",
    "\ud800",
]
ODD += ["string", "object", "array", "integer", "date", [], {}, [[]], ["a", "a"], {"a": 1}, PERSON]
TEXTS = {
    mc.Regex: r"(a|[b-d]{2,3})+\.\d?$",
    mc.Ebnf: 'root ::= ("a" | [b-d]{2,3} item)+\nitem ::= "x"?',
    mc.Lark: 'start: ("a" | B item)+\nB: /[b-d]{2}/\nitem: %json {"type": "null"}',
    mc.JsonSchema: json.dumps(NON_ASCII),
}
TAG = {
    "type": "tag",
    "begin": "<a>",
    "content": {"type": "json_schema", "json_schema": PERSON},
    "end": "</a>",
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PERSON}}]
FAULTS_OF_THE_CALLER = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)


def damaged_json(rng, value):
    if rng.random() < 0.02:
        return rng.choice(ODD)
    if isinstance(value, list):
        return [damaged_json(rng, item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: damaged_json(rng, item) for key, item in value.items() if rng.random() > 0.05}
    return value | ({rng.choice(KEYWORDS): rng.choice(ODD)} if rng.random() < 0.15 else {})


def damaged(rng, data, alphabet):
    pieces = [data[n : n + 1] for n in range(len(data))]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.randint(0, 2)] = rng.choices(alphabet, k=rng.randint(0, 2))
    return data[:0].join(pieces)


def grammars(client, seeds):
    outcomes, walker = Counter(), Walker(client)
    for seed in seeds:
        rng = random.Random(seed)
        kind = rng.choice(list(TEXTS))
        spec = rng.choice(
            [
                kind(damaged(rng, TEXTS[kind], '()[]{}|*+?"\\:=,09a^$\n\0é')),
                mc.JsonSchema(json.dumps(damaged_json(rng, NON_ASCII)), best_effort=seed % 2 == 0),
                mc.StructuralTag(
                    json.dumps({"type": "structural_tag", "format": damaged_json(rng, TAG)})
                ),
                mc.Tools(json.dumps(damaged_json(rng, TOOLS)), damaged_json(rng, "required")),
            ]
        )
        try:
            grammar = client.compile(spec, rng.choice(["auto", "xgrammar", "llguidance"]))
        except mc.GrammarError as error:
            if "crashed" in str(error):
                raise AssertionError(seed, spec) from error
            outcomes["refused"] += 1
        else:
            error = walker.walk(grammar, seed, limit=30).error
            assert error is None or isinstance(error, mc.GrammarError | mc.ValidationFailed), (
                seed,
                spec,
            )
            outcomes["compiled"] += 1
    return outcomes


def messages(target, grammar, seeds):
    outcomes = Counter()
    start = pb.SessionRequest(start=pb.Start(tokenizer_id=grammar._tokenizer_id))
    reasoning = pb.Reasoning(text="b", budget=2)
    opens = [
        pb.Open(sequence=1, grammar_id=grammar.id, stop_tokens=[256]),
        pb.Open(
            sequence=2,
            source=pb.Grammar(regex="[ab]+", steerable=True),
            stop_tokens=[256],
            parent=1,
        ),
        pb.Open(sequence=3, source_of=2, stop_tokens=[256], max_tokens=9, reasoning=reasoning),
    ]
    columns = {
        "sequences": [1, 2, 3],
        "keep": [0] * 3,
        "append_counts": [1, 0, 1],
        "append": [64, 65],
    }
    drafts = {"draft_counts": [2, 0, 1], "draft_tokens": [64, -1, 3], "draft_parents": [-1, 0, -1]}
    steps = [
        pb.Step(id=1, opens=opens, jump=True, max_spans=[1, 0, 9], **columns),
        pb.Step(id=1, opens=opens, **columns, **drafts),
    ]
    alphabet = [bytes([byte]) for byte in (0, 1, 2, 3, 8, 64, 127, 128, 255)]
    with grpc.insecure_channel(target) as channel:
        session = channel.stream_stream("/maskd.v1.MaskService/Session")
        for seed in seeds:
            rng = random.Random(seed)
            request = pb.SessionRequest(step=rng.choice(steps), release_steps=[1])
            if seed % 2:
                body = damaged(rng, request.SerializeToString(), alphabet)
            else:
                column = getattr(request.step, rng.choice([*columns, *drafts, "max_spans"]))
                with contextlib.suppress(IndexError, ValueError):
                    column[rng.randrange(3)] = rng.choice([0, 1, 5, 256, 257, -2, 2**31 - 1])
                body = request.SerializeToString()
            try:
                for response in session(iter([start.SerializeToString(), body]), timeout=20):
                    codes = [f.code for f in pb.SessionResponse.FromString(response).reply.failures]
                    assert pb.FAILURE_CODE_INTERNAL not in codes, seed
                outcomes["answered"] += 1
            except grpc.RpcError as error:
                if error.code() not in FAULTS_OF_THE_CALLER:
                    raise
                outcomes["refused"] += 1
    return outcomes

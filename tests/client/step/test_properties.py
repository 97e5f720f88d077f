"""Seeded random use of the whole interface, against xgrammar in this process."""

import json
import random

import generators
import jsonschema
import numpy as np
import pytest
from support import (
    NON_ASCII,
    PERSON,
    Reference,
    allowed,
    closed,
    passes,
    sample,
    text_of,
    tokens_of,
)

import maskd_client as mc
from maskd.grammar.schema.validator import validator_for

SCHEMAS = [PERSON, NON_ASCII, closed(a={"type": "array", "items": closed(kind={"enum": [1, "x"]})})]
REGEX = "(αβγ|αβδ|[a-c]{2,5}) and then [0-9]{1,3}"


@pytest.fixture(scope="module", params=["tokenizer", "sentencepiece"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)


class Walk:
    """Keeps the same sequences on several connections, and checks every mask."""

    def __init__(self, clients, reference, seed, backend):
        self.clients, self.reference, self.random = clients, reference, random.Random(seed)
        specs = [*(mc.JsonSchema(schema, "spaced") for schema in SCHEMAS), mc.Regex(REGEX)]
        self.grammars = [clients[0].compile(spec, backend) for spec in specs]
        self.peers = [*map(reference.schema, SCHEMAS), reference.compiler.compile_regex(REGEX)]
        self.stops = clients[0].stop_tokens
        self.rows = []
        self.spans_at = {}
        self.full_masks = self.span_masks = 0

    def open(self):
        kind = self.random.randrange(len(self.grammars))
        self.rows.append((kind, [client.open(self.grammars[kind]) for client in self.clients]))

    def pick(self, tokens):
        """Prefers tokens that close a string, or walks would never leave one."""
        spelled = self.clients[0].vocabulary.tokens
        some = [int(self.random.choice(tokens)) for _ in range(300)]
        # After a backslash the reference also allows half of a surrogate pair.
        some = [token for token in some if b"\\" not in spelled[token]] or some
        return next((token for token in some if b'"' in spelled[token]), some[0])

    def edit(self):
        kind, seqs = row = self.random.choice(self.rows)
        action = self.random.random()
        if action < 0.3:
            count = self.random.randint(0, min(len(seqs[0].tokens), 6))
            for seq in seqs:
                seq.rollback(count)
        elif action < 0.5 and len(self.rows) < 8:
            self.rows.append((kind, [seq.fork() for seq in seqs]))
        elif action < 0.6:
            self.rows.remove(row)
            for seq in seqs:
                seq.close()
            self.open()

    def draft(self, kind, log):
        tokens, parents, paths = [], [], {-1: log}
        for node in range(self.random.randint(0, 4)):
            parent = node - 1 if self.random.random() < 0.7 else self.random.randint(-1, node - 1)
            token = self.random.choice([-1, self.random.randrange(1000)])
            if paths[parent] is not None and not self.ended(paths[parent]):
                options = self.reference.allowed(self.peers[kind], paths[parent])
                if self.random.random() < 0.85:
                    token = self.pick(options)
                paths[node] = [*paths[parent], token] if token in options else None
            else:
                paths[node] = None
            tokens.append(token)
            parents.append(parent)
        return mc.Draft(tokens, parents)

    def ended(self, log):
        return bool(log) and log[-1] in self.stops

    def span_at(self, kind, log):
        """The span as a sequence replayed from nothing sees it."""
        key = (kind, *log)
        if key not in self.spans_at:
            with self.clients[0].open(self.grammars[kind]) as replayed:
                replayed.accept(log)
                [self.spans_at[key]] = self.clients[0].step([replayed]).forced()
        return self.spans_at[key]

    def expected(self, kind, log):
        options = self.reference.allowed(self.peers[kind], log)
        if span := self.span_at(kind, log):
            assert span[0] in options
            self.span_masks += 1
            return np.array(span[:1])
        self.full_masks += 1
        return options

    def step(self):
        mode = self.random.choice(["plain", "jump", "drafts"])
        before = [seqs[0].tokens for _, seqs in self.rows]
        options = {"jump": mode == "jump", "max_span": self.random.choice([None, None, 2])}
        if mode == "drafts":
            options["drafts"] = [self.draft(k, seqs[0].tokens) for k, seqs in self.rows]
        steps = [
            client.step([seqs[index] for _, seqs in self.rows], **options)
            for index, client in enumerate(self.clients)
        ]
        bitmask = steps[0].bitmask()
        for step in steps[1:]:
            assert step.bitmask().tobytes() == bitmask.tobytes()
            assert (step.forced(), step.valid()) == (steps[0].forced(), steps[0].valid())

        masks = iter(map(tokens_of, bitmask))
        for row, (kind, seqs) in enumerate(self.rows):
            span = self.span_at(kind, before[row])[: options["max_span"]]
            log = before[row] + span * options["jump"]
            assert (steps[0].forced()[row], seqs[0].tokens) == (span, log)
            mask = next(masks)
            assert np.array_equal(mask, self.expected(kind, log))
            taken = [self.pick(mask)]
            if mode == "drafts":
                path = self.check_draft(kind, log, options["drafts"][row], mask, masks)
                assert steps[0].valid()[row] == path[0]
                taken = path[1] or taken
            for seq in seqs:
                seq.accept(taken)
                assert seq.error is None
                assert seq.finished == self.ended(seq.tokens)

    def check_draft(self, kind, log, draft, first, masks):
        """Returns the length of the valid prefix, and the longest valid path."""
        paths, allowed = {-1: []}, {-1: first}
        for node, (token, parent) in enumerate(zip(*draft, strict=True)):
            allowed[node] = next(masks)
            if parent in paths and token in allowed[parent] and not self.ended(log + paths[parent]):
                paths[node] = [*paths[parent], token]
                assert np.array_equal(allowed[node], self.expected(kind, log + paths[node]))
            else:
                assert allowed[node].tolist() == self.stops
        valid = next(node for node in range(len(draft.tokens) + 1) if node not in paths)
        return valid, max(paths.values(), key=len)


@pytest.mark.slow
def test_random_edits_give_the_masks_of_a_matcher_in_process(daemon, any_tokenizer, backend):
    width, stops = len(any_tokenizer) + 45, [0, any_tokenizer.eos_token_id]
    settings = [("shared_memory", 3), ("inline", 3), ("shared_memory", 0), ("inline", None)]
    first = mc.connect(daemon.target, any_tokenizer, width, stops)
    clients = [first] + [
        mc.connect(daemon.target, first.vocabulary, width, stops, transport=how, table_rows=rows)
        for how, rows in settings
    ]
    walk = Walk(clients, Reference(any_tokenizer, width, stops), len(backend), backend)
    for _ in range(4):
        walk.open()
    for _ in range(120):
        walk.edit()
        walk.step()
    assert min(walk.full_masks, walk.span_masks) > 100
    for client in clients:
        client.close()


def test_jumping_changes_no_token(daemon, any_tokenizer, backend):
    with mc.connect(daemon.target, any_tokenizer) as client:
        grammar = client.compile(mc.JsonSchema(NON_ASCII), backend)
        for seed in range(4):
            plain = sample(client, grammar, seed)
            jsonschema.validate(json.loads(text_of(client, plain)), NON_ASCII)
            assert sample(client, grammar, seed, jump=True).tokens == plain.tokens
            assert sample(client, grammar, seed, jump=True, max_span=1).tokens == plain.tokens


def finishes_valid(client, schema, backend, seed):
    """False if it is refused with a reason, or too long to walk. Any other error fails the test."""
    rng = random.Random(seed)
    options = {"extra_properties": rng.random() < 0.5, "key_order": rng.choice(["schema", "any"])}
    compiling = client.compile_async(mc.JsonSchema(schema, **options), backend, steerable=True)
    if (error := compiling.exception()) is not None:
        assert type(error) is mc.GrammarError, schema
        assert "compiler failed" not in str(error), schema
        assert "nested too deeply" not in str(error), schema
        return False
    if (grammar := compiling.result()).min_tokens > 1000:
        return False
    # Runs of one digit come nearest to a bound.
    liked = [client.vocabulary.tokens.index(text) for text in (rng.choice([b"0", b"9"]), b".")]
    with client.open(grammar, max_tokens=grammar.min_tokens + rng.choice([0, 20, 400])) as seq:
        while not seq.finished:
            tokens = allowed(client, seq)
            likely = [token for token in liked if token in tokens and rng.random() < 0.997]
            seq.accept([likely[0] if likely else rng.choice(sorted(tokens))])
        assert seq.error is None, schema
        assert validator_for(schema).is_valid(json.loads(text_of(client, seq))), schema
    return True


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 48), marks=pytest.mark.slow)])
def test_extreme_numbers_and_zero_bounds_end_valid_or_are_refused(bytewise, backend, seeds):
    finished = 0
    for seed in seeds:
        rng = random.Random(f"{backend} {seed}")
        schema = generators.document(rng, seed % 3, generators.EXTREME)
        schema = schema if seed % 4 else generators.extreme_number(rng)
        finished += finishes_valid(bytewise, schema, backend, seed)
    assert finished > len(seeds) / 3


def test_a_tiny_bound_is_followed_within_a_budget(client):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 5e-324}
    assert all(finishes_valid(client, schema, "auto", seed) for seed in range(3))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"exclusiveMinimum": 0, "maximum": 1e-323}, "0." + "0" * 323 + "1"),
        ({"exclusiveMinimum": 1.7976931348623157e308}, "1.7976931348623157e308"),
        ({"type": "integer", "maximum": 1e23}, "1" + "0" * 23),
        ({"minimum": 1e308}, "2" + "0" * 308 + ".0"),
    ],
    ids=["rounds to zero", "the largest double", "above the double", "overflows"],
)
def test_no_text_passes_that_a_double_would_take_out_of_bounds(bytewise, schema, text):
    assert not passes(bytewise, bytewise.compile(mc.JsonSchema(schema)), text)

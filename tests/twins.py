"""Seeded random use of a client with a state cache, checked against one without."""

import contextlib
import random

from daemons import learn
from support import tokens_of

import maskd_client as mc
from maskd_client import _metrics


@contextlib.contextmanager
def counting():
    """Yields a dict, which after the block holds what it added to each of the client's metrics."""
    before, added = _metrics.counts.copy(), _metrics.Counter()
    yield added
    added.update(_metrics.counts)
    added.subtract(before)


class Twins:
    """Keeps each sequence on both clients. `openings` are (spec, backend, options of `open`)."""

    def __init__(self, cached, plain, openings):
        self.clients, self.openings = (cached, plain), openings
        self.spelled, self.stops = plain.vocabulary.tokens, plain.stop_tokens
        self.ids = {text: token for token, text in enumerate(self.spelled)}
        self.hits = self.misses = 0

    def run_rounds(self, rounds, steps):
        """Each round goes over the start of the last one's walks, which are cached by then."""
        for seed in range(rounds):
            if seed:
                self.run(seed - 1, steps // 2)
            self.run(seed, steps * 3 // 4)
            learn(self.clients[0])

    def run(self, seed, steps, sequences=4):
        self.random, self.pairs = random.Random(seed), []
        for _ in range(steps):
            self.pairs = [pair for pair in self.pairs if self.goes_on(pair)]
            while len(self.pairs) < sequences:
                self.open()
            self.edit(self.random.choice(self.pairs))
            self.step()
        for pair in self.pairs:
            self.both(pair, "close")

    def goes_on(self, pair):
        return not pair[1].finished or self.random.random() < 0.3

    def open(self):
        spec, backend, options = self.random.choice(self.openings)
        steerable, options = "spare" in options, options.copy()
        how = {"steerable": steerable, "tenant": options.pop("tenant", "")}
        grammars = [c.compile(spec, backend, **how) for c in self.clients]
        if steerable:
            options["max_tokens"] = grammars[0].min_tokens + options.pop("spare")
        self.pairs.append(
            [c.open(g, **options) for c, g in zip(self.clients, grammars, strict=True)]
        )

    def both(self, pair, method, *arguments):
        outcomes = []
        for seq in pair:
            try:
                outcomes.append(getattr(seq, method)(*arguments))
            except mc.TokenRejected as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1]

    def edit(self, pair):
        action, log = self.random.random(), pair[1].tokens
        if action < 0.1:
            self.both(pair, "rollback", self.random.randint(0, min(len(log), 5)))
        elif action < 0.15 and len(self.pairs) < 8:
            self.pairs.append([seq.fork() for seq in pair])
        elif action < 0.17:
            self.pairs.remove(pair)
            self.both(pair, "close")
        elif action < 0.18:
            self.both(pair, "accept", [self.random.randrange(len(self.spelled))])
        elif action < 0.24 and not pair[1].finished:
            self.leave_the_span(pair)
        elif action < 0.3 and not pair[1].finished:
            self.respell(pair)

    def respell(self, pair):
        """Writes the last tokens' bytes again, cut into other tokens."""
        last = [self.spelled[t] for t in pair[1].tokens[-self.random.randint(1, 4) :]]
        text, tokens = b"".join(last), []
        while text:
            starts = [text[:n] for n in range(1, len(text) + 1) if text[:n] in self.ids]
            if not starts:
                return
            tokens.append(self.ids[start := self.random.choice(starts)])
            text = text[len(start) :]
        self.both(pair, "rollback", len(last))
        # One client may know a mask that the other has yet to ask for, so both go through a step.
        for seq in pair:
            seq._log.mask = seq._log.state = seq._log.draft = None
            seq._log.tokens += tokens

    def leave_the_span(self, pair):
        """With a token that no mask was seen for, as when a prompt ends inside the answer."""
        with pair[1].fork() as probe:
            [span] = self.clients[1].step([probe]).forced()
        if span and (first := self.spelled[span[0]][:1]) in self.spelled:
            self.both(pair, "accept", [self.spelled.index(first)])

    def pick(self, mask):
        """Prefers tokens that end a string or reasoning, or walks would never leave one."""
        tokens = tokens_of(mask)
        some = [int(self.random.choice(tokens)) for _ in range(self.random.choice([1, 1, 600]))]
        # Few models write odd whitespace, and each such run has states of its own.
        if self.random.random() < 0.9:
            tries = (int(self.random.choice(tokens)) for _ in range(50))
            some = [t for t in some if self.is_tidy(t)] or [
                next(filter(self.is_tidy, tries), some[0])
            ]
        ending = (t for t in some if t < len(self.spelled) and set(self.spelled[t]) & set(b'"<>'))
        return next(ending, some[0])

    def is_tidy(self, token):
        text = self.spelled[token] if token < len(self.spelled) else b""
        return text == text.rstrip()

    def draft(self, seq):
        tokens, parents, paths = [], [], {-1: []}
        for node in range(self.random.randint(0, 3)):
            parent = node - 1 if self.random.random() < 0.7 else self.random.randint(-1, node - 1)
            token = self.random.choice([-1, self.random.randrange(len(self.spelled))])
            if self.random.random() < 0.85:
                with seq.fork() as probe:
                    token = self.pick(
                        self.clients[1].step([probe], drafts=[paths[parent]]).bitmask()[-1]
                    )
            paths[node] = [*paths[parent], token]
            tokens.append(token)
            parents.append(parent)
        return mc.Draft(tokens, parents)

    def step(self):
        mode = self.random.choice(["plain", "plain", "jump", "jump", "drafts"])
        options = {"jump": mode == "jump", "max_span": self.random.choice([None, None, 2, 0])}
        drafts = [mc.Draft([], [])] * len(self.pairs)
        if mode == "drafts":
            drafts = [self.draft(seq) for _, seq in self.pairs]
            options["drafts"] = [*drafts, None]
        with counting() as counts:
            cached = self.clients[0].step([*(seq for seq, _ in self.pairs), None], **options)
        self.hits += counts["state_cache_hits"]
        self.misses += counts["state_cache_misses"]
        plain = self.clients[1].step([*(seq for _, seq in self.pairs), None], **options)
        logs = [self.clients[1].vocabulary.decode(seq.tokens) for _, seq in self.pairs]
        assert cached.forced() == plain.forced(), logs
        assert cached.valid() == plain.valid(), logs
        masks = plain.bitmask()
        assert (cached.bitmask() == masks).all(axis=1).tolist() == [True] * len(masks), logs
        first = 0
        for pair, draft, valid in zip(self.pairs, drafts, plain.valid(), strict=False):
            is_chain = draft.parents[:valid] == list(range(-1, valid - 1))
            taken = draft.tokens[:valid] if is_chain else []
            self.both(pair, "accept", [*taken, self.pick(masks[first + len(taken)])])
            first += 1 + len(draft.tokens)
            ours, theirs = ((s.tokens, s.finished, repr(s.error), s.steered) for s in pair)
            assert ours == theirs

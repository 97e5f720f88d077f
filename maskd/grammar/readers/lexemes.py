"""Cutting terminals into pieces with which a greedy lexer loses no text.

Such a lexer runs all the terminals that may come next, and ends them only at a byte that none of
them takes. So with `"if" NAME | NAME`, it would never read `ifx` as two terminals. Wherever one
terminal may end before a character that another would take, all that run together are cut before
that character, and go on as new terminals. The rest stay whole, which keeps their masks cheap.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from maskd.grammar import cfg
from maskd.grammar.readers import source, unfold, uses
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import machines, strings
from maskd.grammar.regular.algebra import Op, Re

# The limit for all automata and rows together, counted by the terminals in each.
_MAX_WORK = 100_000
_MAX_STATES = 10_000
_MAX_PIECES = 2_000
# A higher count is taken for no limit while cuts are looked for, which can only add some.
_MAX_COUNT = 8
_ASCII = ((0, 0x80),)


class _Lexeme(NamedTuple):
    """The texts of a language that begin with one of these classes."""

    language: Re
    first: frozenset[int]


# What is left of each lexeme that is still running.
_State = tuple[tuple[_Lexeme, Re], ...]


class _Exit(NamedTuple):
    ended: frozenset[_Lexeme]
    # Those that are cut, and what each goes on as.
    going: frozenset[tuple[_Lexeme, _Lexeme]]


class _Plan(NamedTuple):
    """How the lexer runs the lexemes that can meet."""

    edges: machines.Edges
    # For each state, what each lexeme that is cut there goes on as.
    cuts: list[dict[_Lexeme, _Lexeme]]
    exits: set[_Exit]
    whole: set[_Lexeme]


def cut(root: cfg.Rule) -> dict[cfg.Rule, cfg.Rule]:
    """A copy of each rule, with the same texts. Raises TooComplex."""
    copies = _copy(root, lambda symbol: (symbol,))
    widened: dict[Re, Re] = {}
    unfolder = unfold.Unfolder(lambda part: _widened(part, widened) is part)
    while True:
        cutter = _Cutter(uses.Uses(copies[root], _may_be_empty))
        # A count would take a piece from each of its values to each other, so rules keep it.
        counted = {s: unfolder.production(s) for s in cutter.to_cut() if isinstance(s, Re)}
        changes: dict[cfg.Symbol, cfg.Production] = {s: p for s, p in counted.items() if p != (s,)}
        newer = _copy(copies[root], _lookup(changes) if changes else cutter.written)
        copies = {rule: newer[copy] for rule, copy in copies.items()}
        if not changes:
            return copies


def _lookup(changes: dict[cfg.Symbol, cfg.Production]) -> Callable[[cfg.Symbol], cfg.Production]:
    return lambda symbol: changes.get(symbol, (symbol,))


def _copy(
    root: cfg.Rule, terminal: Callable[[cfg.Symbol], cfg.Production]
) -> dict[cfg.Rule, cfg.Rule]:
    copies = {r: r if isinstance(r, source.Tokens) else type(r)() for r in cfg.reachable(root)}

    def copied(symbol: cfg.Symbol) -> cfg.Production:
        if isinstance(symbol, cfg.Rule):
            return (copies[symbol],)
        if isinstance(symbol, cfg.Repeat):
            return (symbol._replace(rule=copies[symbol.rule]),)
        return terminal(symbol)

    for rule, copy in copies.items():
        if copy is not rule:
            copy.productions = [tuple(t for s in p for t in copied(s)) for p in rule.productions]
    return copies


def _may_be_empty(symbol: cfg.Symbol) -> bool | None:
    if isinstance(symbol, cfg.Rule | cfg.Repeat):
        return False if isinstance(symbol, source.Tokens) else None
    return symbol.nullable if isinstance(symbol, Re) else symbol == ""


def _language(symbol: cfg.Symbol) -> Re:
    if isinstance(symbol, cfg.Text):
        return strings.quoted(symbol.language)
    if isinstance(symbol, str):
        return a.literal(symbol)
    return symbol if isinstance(symbol, Re) else a.NOTHING


def _widened(language: Re, done: dict[Re, Re]) -> Re:
    """At least the same texts, in few states."""
    if language not in done:
        inner = a.sequence(language) if language.op is Op.CAT else language.parts
        parts, data = [_widened(part, done) for part in inner], language.data
        if language.op is Op.REPEAT and max(data[0], data[1] or 0) > _MAX_COUNT:
            data = min(data[0], 1), None
        if language.op is Op.NOT:
            done[language] = a.ANYTHING
        else:
            done[language] = a.build(language.op, parts, data)
    return done[language]


class _Cutter:
    def __init__(self, found: uses.Uses) -> None:
        self._work = 0
        exact, done = {s: _language(s) for s in found.symbols}, dict[Re, Re]()
        wide = {
            s: strings.quoted(a.ANYTHING) if isinstance(s, cfg.Text) else _widened(language, done)
            for s, language in exact.items()
        }
        sets = machines.sets_in([*exact.values(), *wide.values()])
        self._alphabet = machines.Alphabet([*sets, _ASCII])
        self._multibyte = set(self._alphabet.within(a.invert(_ASCII)))
        self._moves = self._alphabet.moves
        self._lexemes = {s: _Lexeme(w, frozenset(self._moves(w))) for s, w in wide.items()}
        # The lexemes that may come after each one's terminal.
        self._follow: dict[_Lexeme, set[_Lexeme]] = defaultdict(set)
        # The lexemes that can meet share one list.
        self._groups: dict[_Lexeme, list[_Lexeme]] = {}
        # The classes that may come after each lexeme's terminal.
        self._after: dict[_Lexeme, set[int]] = defaultdict(set)
        self._plans: dict[_Lexeme, _Plan] = {}
        self._made: dict[object, _Plan] = {}
        self._written: dict[cfg.Symbol, cfg.Production] = {}
        self._pieces: dict[tuple[Re, _Lexeme], dict[tuple[Re, _Lexeme] | None, Re]] = {}
        following: dict[cfg.Symbol, int] = defaultdict(int)
        for symbol, after in zip(found.symbols, found.after, strict=True):
            following[symbol] |= after
        for symbol, after in following.items():
            self._add_follow(self._lexemes[symbol], self._lexemes_of(found, after))
        self._meet(self._lexemes_of(found, found.first))
        while self._survey():
            pass

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise a.TooComplex

    def _lexemes_of(self, found: uses.Uses, places: int) -> list[_Lexeme]:
        return [self._lexemes[found.symbols[use]] for use in uses.numbers(places)]

    def _add_follow(self, lexeme: _Lexeme, others: Iterable[_Lexeme]) -> bool:
        """True if any is new."""
        self._groups.setdefault(lexeme, [lexeme])
        new = set(others) - self._follow[lexeme]
        self._follow[lexeme] |= new
        letters = set[int]().union(*[other.first for other in new])
        # The lexer decides at a character's first byte, which others may share.
        self._after[lexeme] |= letters | self._multibyte if letters & self._multibyte else letters
        return bool(new)

    def _meet(self, row: Collection[_Lexeme]) -> bool:
        """These may start together. True if that joins two groups."""
        self._spend(1 + len(row) // 16)
        changed = False
        by_letter: dict[int, _Lexeme] = {}
        for lexeme in row:
            group = self._groups[lexeme]
            for other in {by_letter.setdefault(letter, lexeme) for letter in lexeme.first}:
                if (theirs := self._groups[other]) is not group:
                    theirs += group
                    self._groups |= dict.fromkeys(group, theirs)
                    group, changed = theirs, True
        return changed

    def _survey(self) -> bool:
        """Plans each group. True if the cuts tell of more that may meet or follow."""
        self._plans, exits, changed = {}, set[_Exit](), False
        for lexeme, group in self._groups.items():
            if lexeme not in self._plans:
                key = frozenset((member, frozenset(self._after[member])) for member in group)
                if key not in self._made:
                    self._made[key] = self._make_plan(group)
                self._plans |= dict.fromkeys(group, self._made[key])
                exits |= self._made[key].exits
        for ended, going in exits:
            for lexeme, onward in going:
                changed |= self._add_follow(onward, self._follow[lexeme])
            row = {onward for _, onward in going}.union(*[self._follow[each] for each in ended])
            changed |= self._meet(row)
        return changed

    def _make_plan(self, group: list[_Lexeme]) -> _Plan:
        plan = _Plan([], [], set(), set(group))
        if not any(self._after[lexeme] for lexeme in group):
            return plan

        def moves(state: _State | None) -> dict[int, _State | None]:
            running = state or tuple((lexeme, lexeme.language) for lexeme in group)
            self._spend(len(running))
            ended = frozenset(lexeme for lexeme, rest in state or () if rest.nullable)
            stops = set[int]().union(*[self._after[lexeme] for lexeme in ended])
            targets: dict[int, list[tuple[_Lexeme, Re]]] = defaultdict(list)
            cuts = {}
            for lexeme, rest in running:
                onward = self._moves(rest)
                if letters := stops.intersection(onward):
                    cuts[lexeme] = _Lexeme(rest, frozenset(letters))
                for letter in onward.keys() - letters if state else lexeme.first:
                    targets[letter].append((lexeme, onward[letter]))
            plan.cuts.append(cuts)
            plan.whole.difference_update(cuts)
            if ended:
                plan.exits.add(_Exit(ended, frozenset(cuts.items())))
            return {letter: tuple(target) for letter, target in targets.items()}

        return plan._replace(edges=machines.explore(None, moves, _MAX_STATES)[1])

    def to_cut(self) -> list[cfg.Symbol]:
        plans = self._plans
        return [s for s, x in self._lexemes.items() if x not in plans[x].whole]

    def written(self, symbol: cfg.Symbol) -> cfg.Production:
        if symbol not in self._written:
            lexeme, language = self._lexemes[symbol], _language(symbol)
            if not lexeme.first:
                self._written[symbol] = () if language.nullable else (symbol,)
            elif lexeme in self._plans[lexeme].whole:
                optional = (cfg.Rule([(), (symbol,)]),)
                self._written[symbol] = optional if language.nullable else (symbol,)
            else:
                self._written[symbol] = (self._in_pieces(language, lexeme),)
        return self._written[symbol]

    def _in_pieces(self, language: Re, lexeme: _Lexeme) -> cfg.Rule:
        """The rules recurse to the left, which costs an Earley parser nothing."""
        whole, start = cfg.Rule([()] * language.nullable), (language, lexeme)
        # For each place of a cut, the rule for the text up to it.
        before: dict[tuple[Re, _Lexeme] | None, cfg.Rule] = {None: whole}
        places: list[tuple[tuple[Re, _Lexeme], cfg.Production]] = [(start, ())]
        for place, head in places:
            for target, piece in self._pieces_from(*place).items():
                if target is not None and target not in before:
                    before[target] = cfg.Rule()
                    places.append((target, (before[target],)))
                before[target].productions.append((*head, piece))
        source.drop_dead_ends(whole)
        return whole

    def _pieces_from(self, rest: Re, lexeme: _Lexeme) -> dict[tuple[Re, _Lexeme] | None, Re]:
        """The texts up to each next cut, and up to the terminal's end under None."""
        if (rest, lexeme) in self._pieces:
            return self._pieces[rest, lexeme]
        plan = self._plans[lexeme]
        pieces = self._pieces[rest, lexeme] = {}
        first = {n: to for n, to in self._moves(rest).items() if n in lexeme.first}
        if lexeme in plan.whole:
            ways = ((self._alphabet.chars([n]), to) for n, to in first.items())
            by_target: dict[Re, Re] = defaultdict(lambda: a.NOTHING)
            for letter, to in ways:
                by_target[to] = machines.either(by_target[to], letter)
            pieces[None] = a.alt(*[machines.then(c, to) for to, c in by_target.items()])
            return pieces

        def moves(state: tuple[int, Re]) -> dict[int, tuple[int, Re]]:
            row, onward = plan.edges[state[0]], self._moves(state[1]) if state[0] else first
            return {n: (row[n], to) for n, to in onward.items() if n in row}

        states, edges = machines.explore((0, rest), moves, _MAX_STATES)
        ends: dict[tuple[Re, _Lexeme] | None, list[int]] = defaultdict(list)
        for number, (place, left) in enumerate(states):
            if place and left.nullable:
                ends[None].append(number)
            going = plan.cuts[place].get(lexeme)
            if going and not going.first.isdisjoint(self._moves(left)):
                ends[left, going].append(number)
        for target, final in ends.items():
            self._spend(len(states) + _MAX_WORK // _MAX_PIECES)
            if machine := machines.minimal(edges, final):
                pieces[target] = machines.expression(machine, self._alphabet)
        return pieces

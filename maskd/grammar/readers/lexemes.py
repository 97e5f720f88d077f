"""Cutting terminals into pieces with which a greedy lexer loses no text.

Such a lexer runs all the terminals that may come next, and ends them only at a byte that none of
them takes. So with `"if" NAME | NAME`, it would never read `ifx` as two terminals. Wherever one
terminal may end before a character that another would take, all that run together are cut before
that character, and go on as new terminals. The rest stay whole, which keeps their masks cheap.

A comment or a string that is cut open runs beside all other terminals, as after `a //*`, which may
be a division. In a large grammar, following each such case takes too many pieces, and
`_CoarseCutter` takes over.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from maskd.grammar import cfg
from maskd.grammar.readers import source, unfold, uses
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import machines, strings
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.schema.builder import MAX_WHITESPACE

# The limit for all automata and rows together, counted by the terminals in each.
_MAX_WORK = 100_000
# Past this much, a grammar with free text is cut coarsely.
_SMALL_WORK = 5_000
_MAX_STATES = 10_000
_MAX_PIECES = 2_000
# A higher count is taken for no limit while cuts are looked for, which can only add some.
_MAX_COUNT = 8
_ASCII = ((0, 0x80),)
_PRINTABLE = ((0x20, 0x7F),)
_LETTER = a.ranges_of("e")


class _Lexeme(NamedTuple):
    """The texts of a language that begin with one of these classes."""

    language: Re
    first: frozenset[int]


# What is left of each lexeme that is still running, and the classes that the last one stops.
_State = tuple[tuple[tuple[_Lexeme, Re], ...], frozenset[int]]
# Where a terminal is cut: what is left of it, and what it goes on as. None is its end.
_Place = tuple[Re, _Lexeme] | None


class _Exit(NamedTuple):
    ended: frozenset[_Lexeme]
    # Those that are cut, and what each goes on as.
    going: frozenset[tuple[_Lexeme, _Lexeme]]


class _Plan(NamedTuple):
    """How the lexer runs the lexemes that can meet."""

    edges: machines.Edges
    # For each state, what each lexeme that is cut there goes on as.
    cuts: list[dict[_Lexeme, _Lexeme]]
    # For each state, the classes before which the lexer must stop.
    stops: list[frozenset[int]]
    exits: set[_Exit]
    whole: set[_Lexeme]


def cut(root: cfg.Rule) -> dict[cfg.Rule, cfg.Rule]:
    """A copy of each rule, with the same texts. Raises TooComplex."""
    terminals = {s for rule in cfg.reachable(root) for body in rule.productions for s in body}
    if any(_is_free_text(_wide(symbol, {})) for symbol in terminals):
        for kind, work in (_Cutter, _SMALL_WORK), (_CoarseCutter, _MAX_WORK):
            with contextlib.suppress(a.TooComplex):
                return _cut(root, kind, work)
    return _cut(root, _Cutter, _MAX_WORK)


def _cut(root: cfg.Rule, kind: type[_Cutter], max_work: int) -> dict[cfg.Rule, cfg.Rule]:
    copies = _copy(root, lambda symbol: (symbol,))
    widened: dict[Re, Re] = {}
    unfolder = unfold.Unfolder(lambda part: _widened(part, widened) is part)
    while True:
        cutter = kind(uses.Uses(copies[root], _may_be_empty), max_work)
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


def _wide(symbol: cfg.Symbol, done: dict[Re, Re]) -> Re:
    if isinstance(symbol, cfg.Text):
        return strings.quoted(a.ANYTHING)
    return _widened(_language(symbol), done)


def _is_free_text(language: Re) -> bool:
    """Whether it may be long, and takes more than a name's characters."""
    if language.longest < math.inf:
        return False
    printable = (a.overlap(chars, _PRINTABLE) for chars in machines.sets_in([language]))
    return any(sum(end - start for start, end in chars) >= 80 for chars in printable)


def _has_high_count(part: Re) -> bool:
    return part.op == Op.REPEAT and max(part.data[0], part.data[1] or 0) > _MAX_COUNT


def _widened(language: Re, done: dict[Re, Re]) -> Re:
    """At least the same texts, in few states."""
    if language not in done:
        inner = a.sequence(language) if language.op == Op.CAT else language.parts
        parts, data = [_widened(part, done) for part in inner], language.data
        if _has_high_count(language):
            data = min(data[0], 1), None
        if language.op == Op.NOT:
            done[language] = a.ANYTHING
        else:
            done[language] = a.build(language.op, parts, data)
    return done[language]


class _Cutter:
    def __init__(self, found: uses.Uses, max_work: int) -> None:
        self._work_left = max_work
        exact, done = {s: _language(s) for s in found.symbols}, dict[Re, Re]()
        wide = {symbol: _wide(symbol, done) for symbol in exact}
        sets = machines.sets_in([*exact.values(), *wide.values()])
        self._alphabet = machines.Alphabet([*sets, _ASCII, _LETTER])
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
        self._pieces: dict[tuple[Re, _Lexeme], dict[_Place, Re]] = {}
        following: dict[cfg.Symbol, int] = defaultdict(int)
        for symbol, after in zip(found.symbols, found.after, strict=True):
            following[symbol] |= after
        for symbol, after in following.items():
            self._add_follow(self._lexemes[symbol], self._lexemes_of(found, after))
        self._plan_all(self._lexemes_of(found, found.first))

    def _plan_all(self, first: list[_Lexeme]) -> None:
        self._meet(first)
        while self._survey():
            pass

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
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

    def _make_plan(self, group: list[_Lexeme], free_stops: Sequence[frozenset[int]] = ()) -> _Plan:
        """With `free_stops`, which has those after each class, it follows any text to a stop."""
        plan = _Plan([], [], [], set(), set(group))
        if not free_stops and not any(self._after[lexeme] for lexeme in group):
            return plan

        def moves(state: _State | None) -> dict[int, _State | None]:
            running, stops = state or (tuple((x, x.language) for x in group), frozenset[int]())
            self._spend(len(running))
            ended = frozenset(lexeme for lexeme, rest in running if state and rest.nullable)
            stops = stops.union(*[self._after[lexeme] for lexeme in ended])
            targets: dict[int, list[tuple[_Lexeme, Re]]] = defaultdict(list)
            cuts = {}
            for lexeme, rest in running:
                onward = self._moves(rest)
                if letters := stops.intersection(onward):
                    cuts[lexeme] = _Lexeme(rest, letters)
                for letter in onward.keys() - letters if state else lexeme.first:
                    targets[letter].append((lexeme, onward[letter]))
            plan.cuts.append(cuts)
            plan.stops.append(stops)
            plan.whole.difference_update(cuts)
            if ended:
                plan.exits.add(_Exit(ended, frozenset(cuts.items())))
            if not free_stops:
                return {n: (tuple(target), frozenset()) for n, target in targets.items()}
            return {n: (tuple(targets[n]), s) for n, s in enumerate(free_stops) if n not in stops}

        return plan._replace(edges=machines.explore(None, moves, _MAX_STATES)[1])

    def to_cut(self) -> list[cfg.Symbol]:
        """Leaves out those whose counts are low, as a gap's are, if no cut falls into one."""
        found = (s for s, x in self._lexemes.items() if x not in self._plans[x].whole)
        return [symbol for symbol in found if not self._keeps_counts(symbol)]

    def _keeps_counts(self, symbol: cfg.Symbol) -> bool:
        counted = list(filter(_has_high_count, machines.parts_in([_language(symbol)])))
        if not counted or any(part.longest > MAX_WHITESPACE for part in counted):
            return False
        letters = {n for chars in machines.sets_in(counted) for n in self._alphabet.within(chars)}
        chain = [self._lexemes[symbol]]
        for lexeme in chain:
            plan = self._plans[lexeme]
            after = {state for row in plan.edges for n, state in row.items() if n in letters}
            for state, cuts in enumerate(plan.cuts):
                if (going := cuts.get(lexeme)) and state in after and going.first & letters:
                    return False
                if going and going not in chain:
                    chain.append(going)
        return True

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
        before: dict[_Place, cfg.Rule] = {None: whole}
        places: list[tuple[tuple[Re, _Lexeme], cfg.Production]] = [(start, ())]
        for place, head in places:
            for target, piece in self._pieces_from(*place).items():
                if target is not None and target not in before:
                    before[target] = cfg.Rule()
                    places.append((target, (before[target],)))
                before[target].productions.append((*head, piece))
        source.drop_dead_ends(whole)
        return whole

    def _pieces_from(self, rest: Re, lexeme: _Lexeme) -> dict[_Place, Re]:
        """The texts up to each next cut, and up to the terminal's end under None."""
        if (rest, lexeme) in self._pieces:
            return self._pieces[rest, lexeme]
        plan = self._plans[lexeme]
        pieces = self._pieces[rest, lexeme] = {}
        first = self._first_moves(rest, lexeme)
        if lexeme in plan.whole:
            pieces[None] = self._beginning(first)
            return pieces

        def moves(state: tuple[int, Re]) -> dict[int, tuple[int, Re]]:
            row, onward = plan.edges[state[0]], self._moves(state[1]) if state[0] else first
            return {n: (row[n], to) for n, to in onward.items() if n in row}

        states, edges = machines.explore((0, rest), moves, _MAX_STATES)
        ends = self._places_in(states, lexeme)
        if final := [n for n, (place, left) in enumerate(states) if place and left.nullable]:
            ends[None] = final
        for target, final in ends.items():
            self._spend(len(states) + _MAX_WORK // _MAX_PIECES)
            if machine := machines.minimal(edges, final):
                pieces[target] = machines.expression(machine, self._alphabet)
        return pieces

    def _first_moves(self, rest: Re, lexeme: _Lexeme) -> dict[int, Re]:
        return {n: to for n, to in self._moves(rest).items() if n in lexeme.first}

    def _beginning(self, moves: dict[int, Re]) -> Re:
        """The language whose first moves these are."""
        letters = defaultdict(list)
        for letter in sorted(moves):
            letters[moves[letter]].append(letter)
        return a.alt(*[machines.then(self._alphabet.chars(ns), to) for to, ns in letters.items()])

    def _places_in(self, states: list[tuple[int, Re]], lexeme: _Lexeme) -> dict[_Place, list[int]]:
        """Takes pairs of a plan's state and what is left there, and finds those at each cut."""
        places: dict[_Place, list[int]] = defaultdict(list)
        for number, (state, left) in enumerate(states):
            going = self._plans[lexeme].cuts[state].get(lexeme)
            if going and (first := self._first_moves(left, going)):
                # Named by what may follow the cut, so that all values of a count are one place.
                places[self._beginning(first), going].append(number)
        return places


class _CoarseCutter(_Cutter):
    """Takes all terminals to meet, and cuts free text wherever the lexer must stop for any.

    Free text is left out of the plan. It is taken to end between any two characters of which one
    may be its last, and the other may follow it.
    """

    def _plan_all(self, first: list[_Lexeme]) -> None:
        self._free = {lexeme for lexeme in self._groups if _is_free_text(lexeme.language)}
        free_stops = [frozenset[int]() for _ in self._alphabet.classes]
        for lexeme in self._free:
            states, edges = machines.explore(lexeme.language, self._moves, _MAX_STATES)
            for last in {n for row in edges for n, to in row.items() if states[to].nullable}:
                free_stops[last] |= self._after[lexeme]
        # Every word would be cut into its letters.
        if any(letter in free_stops[letter] for letter in self._alphabet.within(_LETTER)):
            raise a.TooComplex
        while True:
            group = [lexeme for lexeme in self._groups if lexeme not in self._free]
            plan = self._make_plan(group, free_stops)
            cuts = {pair for cuts in plan.cuts for pair in cuts.items()}
            added = [self._add_follow(onward, self._follow[lexeme]) for lexeme, onward in cuts]
            if not any(added) and len(group) + len(self._free) == len(self._groups):
                break
        self._plans = dict.fromkeys(self._groups, plan)

    def to_cut(self) -> list[cfg.Symbol]:
        """Free text keeps its counts, such as that of a gap's spaces. No cut may fall into one."""
        plan, stops_after = next(iter(self._plans.values())), defaultdict[int, set[int]](set)
        for letter, state in {edge for row in plan.edges for edge in row.items()}:
            stops_after[letter] |= plan.stops[state]
        free = [symbol for symbol, lexeme in self._lexemes.items() if lexeme in self._free]
        for part in filter(_has_high_count, machines.parts_in(map(_language, free))):
            letters = {
                n for chars in machines.sets_in([part]) for n in self._alphabet.within(chars)
            }
            if any(stops_after[letter] & letters for letter in letters):
                raise a.TooComplex
        return [symbol for symbol in super().to_cut() if symbol not in free]

    def _first_moves(self, rest: Re, lexeme: _Lexeme) -> dict[int, Re]:
        return self._moves(rest) if lexeme in self._free else super()._first_moves(rest, lexeme)

    def _places_in(self, states: list[tuple[int, Re]], lexeme: _Lexeme) -> dict[_Place, list[int]]:
        if lexeme not in self._free:
            return super()._places_in(states, lexeme)
        numbers, stopped = defaultdict[Re, list[int]](list), defaultdict[Re, set[int]](set)
        for number, (state, left) in enumerate(states):
            if letters := self._plans[lexeme].stops[state].intersection(self._moves(left)):
                numbers[left].append(number)
                stopped[left] |= letters
        places: dict[_Place, list[int]] = defaultdict(list)
        for left, found in numbers.items():
            onward = self._beginning({n: self._moves(left)[n] for n in stopped[left]})
            places[onward, lexeme] += found
        return places

"""The texts that a terminal matches between what stands before it and what may come after."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from maskd.grammar.readers.lark import program
from maskd.grammar.readers.lark.paths import Behind, Ends, Paths, Runner
from maskd.grammar.readers.lark.program import Kind, Program
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import machines
from maskd.grammar.regular.algebra import Ranges, Re
from maskd.grammar.regular.machines import Minimal

_MAX_STATES = 50_000
_MAX_CONDITION_STATES = 1000
# In edges visited, for a whole grammar. That is a few seconds.
_MAX_WORK = 1_500_000
_WORK_PER_WRITTEN_STATE = 50
# A terminal is first tried with no limit in place of a higher count.
_MAX_COUNT = 64


class Context(NamedTuple):
    """What a place between two terminals means for the next ones."""

    behind: Behind
    # The language that the rest of the text must be in, over classes of characters.
    ahead: Re


FREE = Context(frozenset(), a.ANYTHING)


class Terminal:
    def __init__(self, pattern: str, is_loose: bool, name: str, line: int) -> None:
        """A loose terminal need not match all that it can. Raises Unsupported or TooComplex."""
        self.pattern, self.is_loose, self.name, self.line = pattern, is_loose, name, line
        self.wide = Program(pattern, is_loose, _MAX_COUNT)
        # With these, a higher limit could also take texts away.
        if self.wide.is_widened and (self.wide.looks_around or self.wide.is_lazy):
            self.wide = Program(pattern, is_loose)
        self.plain = None if self.wide.looks_around else program.language(pattern)
        self.ends = Ends.AS_PYTHON
        if is_loose:
            self.ends = Ends.ALONE if self.wide.is_lazy else Ends.ANYWHERE


class Gap(NamedTuple):
    """Any number of ignored terminals."""

    terminals: tuple[Terminal, ...]


class Machine(NamedTuple):
    edges: machines.Edges
    # For each state, the contexts that a match leaves if it ends there.
    ends: list[frozenset[Context]]


# A terminal's paths, and the condition that was there before it.
_Run = tuple[Runner, Paths, Re]
_State = tuple[frozenset[_Run], frozenset[Context]]


class Matching:
    def __init__(self, terminals: Sequence[Terminal], more_sets: list[Ranges]) -> None:
        steps = [step for terminal in terminals for step in terminal.wide.steps]
        tested = list(dict.fromkeys(step.data[1] for step in steps if step.kind is Kind.BEHIND))
        taken = [step.data for step in steps if step.kind is Kind.CHAR]
        self.alphabet = machines.Alphabet([*taken, *tested, *more_sets])
        within = {chars: set(self.alphabet.within(chars)) for chars in tested}
        self._letters = range(len(self.alphabet.classes))
        self._behind = [frozenset(c for c in tested if n in within[c]) for n in self._letters]
        self.behinds = list(dict.fromkeys([FREE.behind, *self._behind]))
        self._runners: dict[tuple[Terminal, bool], Runner] = {}
        self._refused: dict[Runner, set[Re]] = {}
        self._machines: dict[object, Machine] = {}
        self._expressions: dict[object, Re] = {}
        self._work = 0
        self._conditions: dict[Re, Re] = {}
        self._by_machine: dict[Minimal | None, Re] = {None: a.NOTHING}
        self.condition(a.ANYTHING)

    def runner(self, terminal: Terminal, exact: bool = False) -> Runner:
        if (key := (terminal, exact and terminal.wide.is_widened)) not in self._runners:
            steps = Program(terminal.pattern, terminal.is_loose) if key[1] else terminal.wide
            ends = Ends.ANYWHERE if steps.is_widened else terminal.ends
            self._runners[key] = Runner(steps, ends, self.alphabet, self._behind)
        return self._runners[key]

    def looks_behind(self, token: Terminal | Gap) -> bool:
        """Whether the character before it matters."""
        runners = map(self.runner, token.terminals if isinstance(token, Gap) else [token])
        return any(len(set(map(runner.start, self.behinds))) > 1 for runner in runners)

    def ends_in_full(self, terminal: Terminal) -> Re | None:
        """A condition under which each of its texts is the whole match, whatever its counts.

        None unless there is only one way through it, so that Python takes the longest match.
        """
        runner = Runner(terminal.wide, Ends.AS_PYTHON, self.alphabet, self._behind)
        states, _ = machines.explore(runner.start(FREE.behind), runner.moves, _MAX_STATES)
        endings = {runner.ending(state) for state in states} - {a.NOTHING}
        return None if runner.has_choices else self.condition(a.both(*endings))

    def _refused_endings(self, runner: Runner) -> set[Re]:
        r"""NOTHING, and those by which Python backs up to a closing mark that it has passed.

        In `"(\\"|[^"])*"`, an escaped quote ends the match if no other comes in all the rest of the
        text. Nobody means that, and it would double the rules and run beside every terminal.
        """
        if runner not in self._refused:
            states, edges = machines.explore(runner.start(FREE.behind), runner.moves, _MAX_STATES)
            last_letters: dict[Re, set[int]] = defaultdict(set)
            for row in edges:
                for letter, target in row.items():
                    last_letters[runner.ending(states[target])].add(letter)
            last_letters.pop(a.NOTHING, None)
            far = set(filter(self._outlasts_any_text, last_letters))
            marks = set[int]().union(*[last_letters[end] for end in last_letters.keys() - far])
            self._refused[runner] = {a.NOTHING, *[e for e in far if last_letters[e] <= marks]}
        return self._refused[runner]

    def _outlasts_any_text(self, ending: Re) -> bool:
        # The class of the last character holds all that the grammar does not single out.
        [ordinary] = [n for n, r in enumerate(self.alphabet.classes) if r[-1][1] == a.END]
        if (later := self.condition(ending.after(ordinary))) in (a.ANYTHING, a.NOTHING):
            return False
        return self.condition(later.after(ordinary)) is later

    def condition(self, language: Re) -> Re:
        """The same expression for all that have this language. Raises TooComplex."""
        if language not in self._conditions:
            states, edges = machines.explore(
                language,
                lambda state: {letter: state.after(letter) for letter in self._letters},
                _MAX_CONDITION_STATES,
            )
            machine = machines.minimal(edges, (n for n, s in enumerate(states) if s.nullable))
            self._conditions[language] = self._by_machine.setdefault(machine, language)
        return self._conditions[language]

    def machine(self, token: Terminal | Gap, context: Context, exact: bool) -> Machine:
        """Unless it is `exact`, it may take more than a high count allows. Raises TooComplex."""
        is_gap = isinstance(token, Gap)
        terminals = token.terminals if isinstance(token, Gap) else (token,)
        runners = tuple(self.runner(terminal, exact) for terminal in terminals)
        if (key := (runners, is_gap, context)) in self._machines:
            return self._machines[key]

        def begun(context: Context) -> list[_Run]:
            return [(runner, runner.start(context.behind), context.ahead) for runner in runners]

        def settled(runs: list[_Run], behind: Behind, ends: set[Context]) -> _State:
            for runner, paths, ahead in runs:
                if (ending := runner.ending(paths)) not in self._refused_endings(runner):
                    end = Context(behind, self.condition(a.both(ahead, ending)))
                    if end.ahead is not a.NOTHING and end not in ends:
                        ends.add(end)
                        runs += begun(end) if is_gap else ()
            return frozenset(runs), frozenset(ends)

        def moves(state: _State) -> dict[int, _State]:
            ways: dict[int, list[_Run]] = defaultdict(list)
            for runner, paths, ahead in state[0]:
                for letter, onward in runner.moves(paths).items():
                    if (left := self.condition(ahead.after(letter))) is not a.NOTHING:
                        ways[letter].append((runner, onward, left))
            self._spend(sum(map(len, ways.values())))
            made: dict[object, _State] = {}
            result = {}
            for letter, runs in ways.items():
                if (way := (tuple(runs), self._behind[letter])) not in made:
                    made[way] = settled(runs, self._behind[letter], set())
                result[letter] = made[way]
            return result

        start = settled(begun(context), context.behind, {context} if is_gap else set())
        states, edges = machines.explore(start, moves, _MAX_STATES)
        self._machines[key] = Machine(edges, [ends for _, ends in states])
        return self._machines[key]

    def expression(self, machine: Machine, final: list[int], plain: Re | None) -> Re:
        """As it was written, if `plain` has the same texts. Raises TooComplex."""
        if (key := (id(machine), tuple(final), plain)) not in self._expressions:
            self._spend(sum(map(len, machine.edges)))
            if (small := machines.minimal(machine.edges, final)) is None:
                self._expressions[key] = a.NOTHING
            elif plain is not None and self._agree(small, plain):
                self._expressions[key] = plain
            else:
                self._spend(_WORK_PER_WRITTEN_STATE * len(small.edges))
                self._expressions[key] = machines.expression(small, self.alphabet)
        return self._expressions[key]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise a.TooComplex

    def _agree(self, machine: Minimal, language: Re) -> bool:
        pairs, seen = [(0, language)], {(0, language)}
        for state, rest in pairs:
            moves, row = self.alphabet.moves(rest), machine.edges[state]
            if rest.nullable != (state in machine.final) or len(moves) != len(row):
                return False
            new = {(target, moves.get(letter, a.NOTHING)) for letter, target in row} - seen
            seen |= new
            pairs += new
            if len(pairs) > _MAX_STATES:
                return False
        return True

"""Following all the ways through a regex at once, to find where Python would end the match.

That depends on the text that follows: `/[a-z]+/` ends only before something other than a letter.
So each way carries a *condition*, the language that the rest of the text must be in. Its
characters are the numbers of an alphabet's classes.
"""

import enum
from functools import partial

from maskd.grammar.readers.lark.program import Kind, Program
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges, Re
from maskd.grammar.regular.machines import Alphabet

# Steps that take a character or match, each with its condition. The preferred one is first.
Paths = tuple[tuple[int, Re], ...]
# Of the sets that lookbehinds test, those that hold the previous character.
Behind = frozenset[Ranges]


class Ends(enum.Enum):
    # Where `re.match` would end.
    AS_PYTHON = enum.auto()
    # Where it would, if the text ended there.
    ALONE = enum.auto()
    ANYWHERE = enum.auto()
    AT_FIRST = enum.auto()


class Runner:
    def __init__(self, program: Program, ends: Ends, alphabet: Alphabet, behind: list[Behind]):
        """`behind` has an entry for each class."""
        self._steps, self._start, self._ends = program.steps, program.start, ends
        self._alphabet, self._behind = alphabet, behind
        self._letters: dict[Ranges, list[int]] = {}
        self._closures: dict[tuple[int, Behind], Paths] = {}
        self._onward: dict[int, Re] = {}
        self._moves: dict[Paths, dict[int, Paths]] = {}
        self._endings: dict[Paths, Re] = {}
        # Whether some text has been seen to have two ways, or to prefer its end to going on.
        self.has_choices = False

    def start(self, behind: Behind) -> Paths:
        return self._ranked(list(self._closure(self._start, behind)))

    def moves(self, paths: Paths) -> dict[int, Paths]:
        if paths not in self._moves:
            ways: dict[int, list[tuple[int, Re]]] = {}
            for step, condition in paths:
                for letter in self._letters_of(step):
                    if (left := condition.after(letter)) is not a.NOTHING:
                        ways.setdefault(letter, []).append((self._steps[step].targets[0], left))
            made: dict[object, Paths] = {}
            moves = self._moves[paths] = {}
            for letter, targets in ways.items():
                self.has_choices |= len(targets) > 1
                if (key := (tuple(targets), behind := self._behind[letter])) not in made:
                    made[key] = self._ranked(
                        [
                            (step, a.both(left, condition))
                            for target, left in targets
                            for step, condition in self._closure(target, behind)
                        ]
                    )
                if made[key]:
                    moves[letter] = made[key]
        return self._moves[paths]

    def ending(self, paths: Paths) -> Re:
        """The condition on which the match ends here."""
        if paths not in self._endings:
            options, rivals = [], list[tuple[int, Re]]()
            for step, condition in paths:
                if not step:
                    options.append(a.both(condition, a.other_than(self._any_matches(rivals))))
                elif self._ends is Ends.AS_PYTHON:
                    rivals.append((step, condition))
            self._endings[paths] = a.alt(*options)
        return self._endings[paths]

    def _ranked(self, paths: list[tuple[int, Re]]) -> Paths:
        """A path counts only where no preferred one has matched, or is at the same step."""
        if self._ends is Ends.AT_FIRST:
            paths.sort(key=lambda path: path[0] != 0)
        result, unmatched, sure = dict[tuple[int, Re], None](), a.ANYTHING, set[int]()
        for step, given in paths:
            self.has_choices |= 0 in sure
            if step in sure or (condition := a.both(given, unmatched)) is a.NOTHING:
                continue
            result[step, condition] = None
            if given is a.ANYTHING:
                sure.add(step)
            if not step and self._ends is not Ends.ANYWHERE:
                unmatched = a.both(unmatched, a.other_than(given))
        return tuple(result)

    def _letters_of(self, step: int) -> list[int]:
        if not step:
            return []
        if (chars := self._steps[step].data) not in self._letters:
            self._letters[chars] = self._alphabet.within(chars)
        return self._letters[chars]

    def _closure(self, start: int, behind: Behind) -> Paths:
        """The paths that a step leads to before the next character."""
        if (start, behind) in self._closures:
            return self._closures[start, behind]
        found, seen = [], set()
        # With the loops whose current round has taken no character: Python leaves those.
        stack = [(start, a.ANYTHING, frozenset[int]())]
        while stack:
            number, condition, idle = entry = stack.pop()
            self.has_choices |= entry in seen
            if entry in seen or condition is a.NOTHING:
                continue
            seen.add(entry)
            kind, targets, data = self._steps[number]
            if kind in (Kind.MATCH, Kind.CHAR):
                found.append((number, condition))
            elif kind is Kind.LOOP:
                loop, is_lazy = data
                ways = [(targets[1], condition, idle - {loop})]
                ways += [(targets[0], condition, idle | {loop})] * (loop not in idle)
                stack += ways[::-1] if is_lazy else ways
            elif kind is Kind.AHEAD:
                test = self._any_matches(self._closure(data[1], behind))
                test = a.other_than(test) if data[0] else test
                stack.append((targets[0], a.both(condition, test), idle))
            elif kind is Kind.CHOICE or data[0] != (data[1] in behind):
                stack += [(target, condition, idle) for target in reversed(targets)]
        self.has_choices |= len({step for step, _ in found}) < len(found)
        self._closures[start, behind] = tuple(dict.fromkeys(found))
        return self._closures[start, behind]

    def _any_matches(self, paths: Paths | list[tuple[int, Re]]) -> Re:
        """The texts in which one of the paths comes to a match."""
        for step, _ in paths:
            if step not in self._onward:
                self._onward[step] = (
                    a.Lazy(False, partial(self._write, step)) if step else a.ANYTHING
                )
        return a.alt(*[a.both(condition, self._onward[step]) for step, condition in paths])

    def _write(self, step: int) -> Re:
        alike: dict[Behind, list[tuple[int, int]]] = {}
        for letter in self._letters_of(step):
            alike.setdefault(self._behind[letter], []).append((letter, letter + 1))
        [target] = self._steps[step].targets
        return a.alt(
            *[
                a.cat(a.chars(a.merge(letters)), self._any_matches(self._closure(target, behind)))
                for behind, letters in alike.items()
            ]
        )

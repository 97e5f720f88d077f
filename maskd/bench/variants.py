"""Many different documents from a schema's few real ones, as a server would see them."""

import json
import random
import string
from collections.abc import Callable, Iterator
from typing import Any

from maskd.bench.corpus import Case
from maskd.grammar.schema.validator import validator_for

_WORDS = """
account address after amber archive balance before bridge café capital channel client cloud coffee
column daily default delivery design device early east energy engine example field final forest
garden global green harbour health image import island Jordan kitchen large letter library Lisbon
local market member method mobile morning München network north number office order Osaka package
paper payment people primary project public quarter record region release report river sample
school second server service small source station storage summer support system table ticket today
travel update value village water weekly window winter 2024
"""
_ENDINGS = ("", "", "", ".", ".", "!", ")")
_DROPPED_SHARE = 0.15
_TRIALS = 3
_ATTEMPTS_PER_DOCUMENT = 5

Path = tuple[str | int, ...]
Change = Callable[[Any], Any]


def vary(case: Case, count: int) -> list[Any]:
    """Up to `count` distinct valid documents. Values, optional keys and array lengths vary."""
    rng, is_valid = random.Random(case.name), validator_for(case.schema).is_valid
    enums = list(_enums(case.schema))
    templates = [_Template(doc, is_valid, enums, rng) for doc in case.documents if is_valid(doc)]
    found: dict[str, Any] = {}
    for _ in range(count * _ATTEMPTS_PER_DOCUMENT if templates else 0):
        if len(found) < count and is_valid(document := rng.choice(templates).make()):
            found[json.dumps(document)] = document
    return list(found.values())


def renamed(case: Case, number: int) -> Case:
    """Another schema of the same shape: each property's name gets a word before it."""
    words = _WORDS.split()
    prefix = f"{words[number % len(words)]}{number // len(words) or ''}_"
    names = {path[-1] for path, _ in _values(case.schema, ()) if path[-2:-1] == ("properties",)}

    def name(key: Any) -> Any:
        return prefix + key if isinstance(key, str) and key in names else key

    def rename(value: Any, is_data: bool, under: str = "") -> Any:
        if isinstance(value, list):
            return [name(v) if under == "required" else rename(v, is_data) for v in value]
        if not isinstance(value, dict):
            return value
        if is_data or under == "properties":
            return {name(key): rename(member, is_data) for key, member in value.items()}
        return {key: rename(member, False, key) for key, member in value.items()}

    return Case(prefix + case.name, rename(case.schema, False), rename(case.documents, True))


class _Template:
    """Finds, by trying each alone, the boldest change to each value that keeps a document valid."""

    def __init__(
        self, document: Any, is_valid: Callable[[Any], bool], enums: list[Any], rng: random.Random
    ) -> None:
        self._document, self._rng, self._words = document, rng, _WORDS.split()
        self._changes: dict[Path, Change] = {}
        self._optional: set[Path] = set()
        for path, value in _values(document, ()):
            for change in self._changes_for(value, enums):
                if all(is_valid(_with(document, path, change)) for _ in range(_TRIALS)):
                    self._changes[path] = change
                    break
            for key in value if isinstance(value, dict) else ():
                others = {name: member for name, member in value.items() if name != key}
                if is_valid(_with(document, path, lambda _, others=others: others)):  # type: ignore[misc]
                    self._optional.add((*path, key))

    def make(self) -> Any:
        return self._make(self._document, ())

    def _make(self, value: Any, path: Path) -> Any:
        change = self._changes.get(path, lambda same: same)
        if isinstance(value, dict):
            return {
                key: self._make(member, (*path, key))
                for key, member in value.items()
                if (*path, key) not in self._optional or self._rng.random() > _DROPPED_SHARE
            }
        if isinstance(value, list):
            return [self._make(value[n], (*path, n)) for n in change(list(range(len(value))))]
        return change(value)

    def _changes_for(self, value: Any, enums: list[Any]) -> list[Change]:
        rng = self._rng
        changes: list[Change] = [
            lambda _, values=values: rng.choice(values)  # type: ignore[misc]
            for values in enums
            if value in values and not isinstance(value, list | dict)
        ]
        if isinstance(value, bool):
            changes += [lambda _: rng.random() < 0.5]
        elif isinstance(value, int):
            changes += [lambda n: rng.randint(0, 3 * abs(n) + 9), lambda n: n - rng.randint(0, 1)]
        elif isinstance(value, float):
            changes += [lambda x: round(x * rng.uniform(0.5, 1), rng.randint(1, 4))]
        elif isinstance(value, str):
            changes += [self._prose, self._same_shape, self._lower_digits]
        elif isinstance(value, list) and value:
            changes += [lambda items: rng.choices(items, k=rng.randint(1, len(items) + 1))]
        return changes

    def _prose(self, text: str) -> str:
        length = len(text) * self._rng.uniform(0.3, 1.5)
        prose = self._rng.choice(self._words).capitalize()
        while len(prose) < length:
            prose += " " + self._rng.choice(self._words)
        return prose + self._rng.choice(_ENDINGS)

    def _same_shape(self, text: str) -> str:
        kinds = (string.digits, "abcdef", string.ascii_lowercase, string.ascii_uppercase)
        return "".join(self._rng.choice(next((k for k in kinds if c in k), c)) for c in text)

    def _lower_digits(self, text: str) -> str:
        """Keeps dates and addresses in range."""
        return "".join(str(self._rng.randint(1, int(c))) if c in "23456789" else c for c in text)


def _values(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(member, (*path, key))


def _with(value: Any, path: Path, change: Change) -> Any:
    if not path:
        return change(value)
    copy = value.copy()
    copy[path[0]] = _with(value[path[0]], path[1:], change)
    return copy


def _enums(schema: Any) -> Iterator[Any]:
    for path, value in _values(schema, ()):
        if path[-1:] == ("enum",) and isinstance(value, list) and value:
            yield value

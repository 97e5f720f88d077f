"""JSON with no schema, where a mask can spoil the first key."""

import re

from benchmarks.accuracy.tasks import Task

MEASURE = "own first keys"
_SUBJECTS = {
    "country and capital": ["Norway, Oslo", "Kenya, Nairobi", "Peru, Lima"],
    "name and age": ["Aiko Tanaka, 28", "Omar Haddad, 54", "Lena Vogt, 7"],
    "title and author": ["Emma, Jane Austen", "Ulysses, James Joyce", "Dracula, Bram Stoker"],
    "product and price": ["kettle, 24.50", "desk lamp, 39", "notebook, 3.20"],
    "city and temperature": ["Cairo, 35", "Reykjavik, -2", "Hanoi, 29"],
    "animal and sound": ["cow, moo", "duck, quack", "cat, meow"],
}


def read() -> list[Task]:
    prompts = [f"Give JSON with the {keys}: {x}." for keys, xs in _SUBJECTS.items() for x in xs]
    return [Task([{"role": "user", "content": p}], 80, {"type": "object"}) for p in prompts]


def score(_tasks: list[Task], texts: list[str], unmasked: list[str]) -> float:
    """The share with the unmasked model's first key, of the prompts for which it wrote one."""
    pairs = zip(map(_first_key, texts), map(_first_key, unmasked), strict=True)
    same = [key == own for key, own in pairs if own is not None]
    return sum(same) / len(same) if same else float("nan")


def _first_key(text: str) -> str | None:
    found = re.search(r'\{\s*"((?:[^"\\]|\\.)*)"', text)
    return found[1] if found else None

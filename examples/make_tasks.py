"""Writes tasks for `maskd eval`, with answers that it computes.

python examples/make_tasks.py > examples/tasks.jsonl
"""

import json
import random
from typing import Any

PER_GROUP = 40

NAMES = ["Ada", "Bo", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana"]
CITIES = ["Lisbon", "Osaka", "Nairobi", "Quito", "Perth", "Tallinn"]
THINGS = ["apples", "pencils", "coins", "books"]

Task = tuple[str, dict[str, Any], dict[str, Any]]


def arithmetic(rng: random.Random) -> Task:
    name, thing = rng.choice(NAMES), rng.choice(THINGS)
    start, gained, lost = rng.randint(10, 30), rng.randint(2, 15), rng.randint(2, 9)
    prompt = (
        f"{name} has {start} {thing}, buys {gained} more, and then gives {lost} away. "
        f"How many {thing} does {name} have now?"
    )
    return prompt, {"count": start + gained - lost}, {"count": {"type": "integer"}}


def extraction(rng: random.Random) -> Task:
    name, age, (old, new) = rng.choice(NAMES), rng.randint(18, 80), rng.sample(CITIES, 2)
    prompt = (
        f"{name}, who is {age}, moved from {old} to {new} last year. "
        "Give this person's name, age and current city."
    )
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
    return prompt, {"name": name, "age": age, "city": new}, fields


def choice(rng: random.Random) -> Task:
    ages = dict(zip(rng.sample(NAMES, 3), rng.sample(range(18, 80), 3), strict=True))
    prompt = " ".join(f"{name} is {age}." for name, age in ages.items()) + " Who is the oldest?"
    return prompt, {"oldest": max(ages, key=ages.__getitem__)}, {"oldest": {"enum": sorted(ages)}}


if __name__ == "__main__":
    rng = random.Random(0)
    for make in (arithmetic, extraction, choice):
        for _ in range(PER_GROUP):
            prompt, expected, fields = make(rng)
            schema = {"type": "object", "properties": fields, "required": list(fields)}
            task = {"prompt": prompt, "expected": expected, "schema": schema}
            print(json.dumps({"group": make.__name__, **task}))

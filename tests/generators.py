"""Random schemas that mix every keyword, values to try against them, and structural tags."""

import functools
import itertools
import sys
from typing import NamedTuple

import maskd_client as mc

NAMES = ["a", "b", "ab", "é", 'q"']
STRINGS = ["", "a", "ab", "ba", "abc", "1", "é", "\n", 'q"', "2024-02-29", "1.2.3.4"]
NUMBERS = [0, 1, -1, 2, 3, 6, 10, -7, 0.5, -1.5, 2.25, 2**63]
PATTERNS = ["^a", "b$", "b", "^[ab]*$", r"^\d+$", r"\S", "^(?!a)", "^.{2}$", r"^\w|é"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


class Pools(NamedTuple):
    numbers: list
    counts: list
    divisors: list


USUAL = Pools(NUMBERS, [0, 1, 2, 3], [2, 3, 0.5, 0.25])
_HUGE = [2**53 + 1, 2**64, 1e22, 1e308, sys.float_info.max, 10**400]
_TINY = [5e-324, 1e-323, sys.float_info.min, 1e-200, 1e-17]
EXTREME = Pools(
    [0, 0, -0.0, 1, *[sign * number for number in _HUGE + _TINY for sign in (1, -1)]],
    [0, 0, 0, 0, 0.0, 1, 1, 2, 2**20, 2**20 + 1, 2**32, 2**64, 1e308, 10**400],
    [1, 1e-14, 1e15, *_HUGE, *_TINY],
)


def value(rng, depth=2, numbers=NUMBERS):
    kind = rng.randrange(7 if depth else 4)
    if kind < 4:
        return rng.choice([STRINGS, numbers, [True, False, None], numbers[:4]][kind])
    if kind == 4:
        return [value(rng, depth - 1, numbers) for _ in range(rng.randrange(4))]
    return {name: value(rng, depth - 1, numbers) for name in rng.sample(NAMES, rng.randrange(4))}


def document(rng, depth=3, pools=USUAL):
    root = schema(rng, depth, pools=pools)
    return root if isinstance(root, bool) else root | {"$defs": {"d": schema(rng, 1, False, pools)}}


def extreme_number(rng):
    result = {"type": rng.choice(["number", "number", "integer"])}
    for keyword in rng.sample(BOUNDS, rng.randint(1, 2)):
        result[keyword] = rng.choice(EXTREME.numbers)
    return result | ({"multipleOf": rng.choice(EXTREME.divisors)} if rng.random() < 0.2 else {})


def schema(rng, depth, refs=True, pools=USUAL):
    if rng.random() < 0.06:
        return rng.random() < 0.6

    def sub():
        return schema(rng, depth - 1, refs, pools)

    def subs():
        return [sub() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def count():
        return rng.choice(pools.counts)

    def member():
        return {"$ref": "#"} if refs and rng.random() < 0.1 else sub()

    def number():
        return rng.choice(pools.numbers)

    families = {
        "string": {
            "minLength": count,
            "maxLength": count,
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4", "colour"]),
        },
        "number": {
            **dict.fromkeys(BOUNDS, number),
            "multipleOf": lambda: rng.choice(pools.divisors),
        },
        "array": {"minItems": count, "maxItems": count, "uniqueItems": lambda: True},
        "object": {"required": names, "minProperties": count, "maxProperties": count},
    }
    common = {
        "enum": lambda: [value(rng, 1, pools.numbers) for _ in range(rng.randint(1, 4))],
        "const": lambda: value(rng, 1, pools.numbers),
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
    }
    if depth:
        families["array"] |= {
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], member),
            **dict.fromkeys(["minContains", "maxContains"], count),
            "prefixItems": subs,
        }
        families["object"] |= {
            "properties": lambda: {name: member() for name in names()},
            "patternProperties": lambda: {rng.choice(PATTERNS): sub()},
            "dependentRequired": lambda: {rng.choice(NAMES): names()},
            "dependentSchemas": lambda: {rng.choice(NAMES): sub()},
            **dict.fromkeys(
                ["additionalProperties", "unevaluatedProperties", "propertyNames"], sub
            ),
        }
        common |= dict.fromkeys(["allOf", "anyOf", "oneOf"], subs)
        common |= dict.fromkeys(["not", "if"], sub)
        common |= {"$ref": lambda: "#/$defs/d"} if refs else {}

    kind = rng.choice([*families, "object"])
    result = {"type": kind} if rng.random() < 0.5 else {}
    for table, most in ((families[kind], 3), (common, 2 if depth else 1)):
        for keyword in rng.sample(list(table), rng.randint(0, most)):
            result[keyword] = table[keyword]()
    if "if" in result:
        result |= {keyword: sub() for keyword in rng.sample(["then", "else"], rng.randint(1, 2))}
    return result


MARKERS = ["<a>", "</a>", "<b>", "\n", "ab", "b"]


def tag_format(rng, depth=2):
    """A structural tag's format, whose few markers overlap with each other and with its text."""

    def tag(begin):
        content = tag_format(rng, depth - 1)
        return {"type": "tag", "begin": begin, "content": content, "end": rng.choice(MARKERS)}

    def some():
        return [tag_format(rng, depth - 1) for _ in range(rng.randint(2, 3))]

    def flags():
        return {name: rng.random() < 0.3 for name in ("at_least_one", "stop_after_first")}

    def excluded():
        return {"excludes": rng.sample(MARKERS, rng.randint(0, 2))}

    kinds = {
        "const_string": lambda: {"value": rng.choice(MARKERS)},
        "any_text": excluded,
        "regex": lambda: {"pattern": rng.choice(["[ab]+", "a?b", r"\d{1,2}"])},
        "json_schema": lambda: {"json_schema": rng.choice([{"type": "object"}, {"enum": STRINGS}])},
    }
    if depth:
        kinds = dict([rng.choice(list(kinds.items()))]) | {
            "sequence": lambda: {"elements": some()},
            "or": lambda: {"elements": some()},
            "tag": lambda: tag(rng.choice(MARKERS)),
            "triggered_tags": lambda: (
                {"triggers": ["<"], "tags": [tag("<a>"), tag("<b>")]} | flags() | excluded()
            ),
            "tags_with_separator": lambda: {"tags": [tag("<a>")], "separator": "b"} | flags(),
        }
    kind = rng.choice(list(kinds))
    return {"type": kind} | kinds[kind]()


@functools.cache
def vocabulary():
    """Every byte, and short runs of the characters that the generated grammars use."""
    runs = [
        *itertools.product('<>/ab"{}[]:, 1\n', repeat=2),
        *itertools.product('<>/ab"', repeat=3),
    ]
    tokens = [bytes([byte]) for byte in range(256)] + ["".join(run).encode() for run in runs]
    return mc.Vocabulary(
        [*tokens, b"<end>"], stop_tokens=[len(tokens)], special_tokens=[len(tokens)]
    )

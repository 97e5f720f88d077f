"""Reading the normal form in which xgrammar prints a grammar back into rules."""

import re
from collections import defaultdict

from maskd.backends.ebnf import STRING, unescape
from maskd.grammar import cfg
from maskd.grammar.regular import algebra
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Refused

_CLASS = r"\[(?:[^\]\\]|\\.)*\]"
_LEXEME = re.compile(
    rf"(?P<string>{STRING})|(?P<set>{_CLASS})(?P<star>\*)?|(?P<lookahead>\(=)|(?P<bar>\|)"
    r"|(?P<name>[\w.\-]+)(?:(?P<macro>\()|\{(?P<low>\d+), (?P<high>-?\d+)\})?"
)
_CHAR = r"\\(?:x\w{2}|u\w{4}|U\w{8}|.)|."
_RANGE = re.compile(rf"({_CHAR})(?:-({_CHAR}))?")


def read(printed: str) -> cfg.Rule:
    """Raises Refused for what is no plain context-free grammar."""
    rules: dict[str, cfg.Rule] = defaultdict(cfg.Rule)
    for line in filter(None, printed.split("\n")):
        name, _, text = line.partition(" ::= ")
        if "[" in name:
            raise Refused("a token budget cannot follow a rule with attributes")
        bodies: list[list[cfg.Symbol]] = [[]]
        for lexeme in _LEXEME.finditer(text):
            # A lookahead only repeats what the other rules say.
            if lexeme["lookahead"]:
                break
            if lexeme["bar"]:
                bodies.append([])
            else:
                bodies[-1].append(_symbol(lexeme, rules))
        rules[name].productions = list(map(tuple, bodies))
    return rules["root"]


def _symbol(lexeme: re.Match[str], rules: dict[str, cfg.Rule]) -> cfg.Symbol:
    if lexeme["string"]:
        return unescape(lexeme["string"][1:-1])
    if lexeme["set"]:
        characters = _characters(lexeme["set"][1:-1])
        return algebra.repeat(characters) if lexeme["star"] else characters
    if lexeme["macro"]:
        raise Refused(f"a token budget cannot follow what xgrammar compiles as {lexeme['name']}()")
    rule = rules[lexeme["name"]]
    if lexeme["low"] is None:
        return rule
    high = int(lexeme["high"])
    return cfg.Repeat(rule, int(lexeme["low"]), None if high < 0 else high)


def _characters(text: str) -> Re:
    pairs = _RANGE.findall(text.removeprefix("^"))
    ranges = algebra.merge((ord(unescape(a)), ord(unescape(b or a)) + 1) for a, b in pairs)
    return algebra.chars(algebra.invert(ranges) if text.startswith("^") else ranges)

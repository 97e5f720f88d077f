"""Reading the normal form of EBNF in which xgrammar prints a grammar."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from maskd.grammar import cfg
from maskd.grammar.regular import algebra
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Refused

STRING = r'"(?:[^"\\]|\\.)*"'
_LEXEME = re.compile(
    rf"""
    ^(?P<rule>[^\s\[]+)(?:\[(?:{STRING}|[^\]"])*\])?\ ::=
    | (?P<string>{STRING})
    | \[(?:[^\]\\]|\\.)*\]
    | (?P<open>\(=|[\w.\-]*=?\()
    | (?P<close>\))
    | (?P<bar>\|)
    | (?P<name>[\w.\-]+)(?P<optional>\{{0,)?
    """,
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE = re.compile(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8})|(.))")
_SHORT_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
# These hold text that is excluded or looked ahead to, and that the rule does not match.
_UNMATCHED = {"(=", "excludes=(", "ExcludeToken("}
_CLASS = r"\[(?:[^\]\\]|\\.)*\]"
_RULE_LEXEME = re.compile(
    rf"(?P<string>{STRING})|(?P<set>{_CLASS})(?P<star>\*)?|(?P<lookahead>\(=)|(?P<bar>\|)"
    r"|(?P<name>[\w.\-]+)(?:(?P<macro>\()|\{(?P<low>\d+), (?P<high>-?\d+)\})?"
)
_CHAR = r"\\(?:x\w{2}|u\w{4}|U\w{8}|.)|."
_RANGE = re.compile(rf"({_CHAR})(?:-({_CHAR}))?")


class Outline(NamedTuple):
    # For each rule and alternative, the rules that it cannot do without.
    needs: dict[str, list[set[str]]]
    uses: dict[str, set[str]]
    literals: list[str]
    token_ids: set[int]


def outline(printed: str) -> Outline:
    result = Outline({}, {}, [], set())
    groups: list[str] = []
    rule, after_string = "", False
    for lexeme in _LEXEME.finditer(printed):
        if lexeme["rule"]:
            rule, groups = lexeme["rule"], []
            result.needs[rule], result.uses[rule] = [set()], set()
        elif lexeme["open"]:
            groups.append(lexeme["open"])
        elif lexeme["close"]:
            del groups[-1:]
        elif _UNMATCHED.intersection(groups):
            pass
        elif lexeme["bar"]:
            result.needs[rule].append(set())
        elif lexeme["string"]:
            # A regex is printed one character at a time.
            start = result.literals.pop() if after_string else ""
            result.literals.append(start + unescape(lexeme["string"][1:-1]))
        elif name := lexeme["name"]:
            in_macro = any(group != "(" for group in groups)
            if name.isdigit() and any(group.startswith("Token") for group in groups):
                result.token_ids.add(int(name))
            result.uses[rule].add(name)
            if not lexeme["optional"] and not in_macro:
                result.needs[rule][-1].add(name)
        after_string = bool(lexeme["string"]) and not _UNMATCHED.intersection(groups)
    return result


def endless_rule(grammar: Outline, root: str = "root") -> str | None:
    """A reachable rule that matches no finite text, if there is one."""
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ready = []
    for rule, alternatives in grammar.needs.items():
        for names in alternatives:
            missing = {name for name in names if name in grammar.needs}
            if not missing:
                ready.append(rule)
            for name in missing:
                waiting[name].append((rule, missing))
    finite = set()
    while ready:
        done = ready.pop()
        finite.add(done)
        for rule, missing in waiting.pop(done, ()):
            missing.remove(done)
            if not missing:
                ready.append(rule)

    seen, stack = {root}, [root]
    while stack:
        rule = stack.pop()
        if rule not in finite:
            return rule
        new = sorted(name for name in grammar.uses[rule] - seen if name in grammar.needs)
        seen.update(new)
        stack += new
    return None


def read(printed: str) -> cfg.Rule:
    """Raises Refused for what is no plain context-free grammar."""
    rules: dict[str, cfg.Rule] = defaultdict(cfg.Rule)
    for line in filter(None, printed.split("\n")):
        name, _, text = line.partition(" ::= ")
        if "[" in name:
            raise Refused("a token budget cannot follow a rule with attributes")
        bodies: list[list[cfg.Symbol]] = [[]]
        for lexeme in _RULE_LEXEME.finditer(text):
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


def unescape(text: str) -> str:
    return _ESCAPE.sub(_unescape, text)


def _unescape(match: re.Match[str]) -> str:
    if match[4]:
        return _SHORT_ESCAPES.get(match[4], match[4])
    return chr(int(match[1] or match[2] or match[3], 16))


def longest_forced_text(printed: str) -> float:
    """An estimate in characters: the most literal text that the shortest way through a rule has."""
    bodies = {}
    for line in printed.split("\n"):
        name, _, body = line.partition(" ::= ")
        bodies[name.partition("[")[0]] = body
    # A rule counts as endless while it is being measured, so that recursion is never the shortest.
    lengths: dict[str, float] = {}

    def measure(name: str) -> float:
        if name not in lengths:
            lengths[name], totals = math.inf, [0.0]
            for lexeme in _RULE_LEXEME.finditer(bodies.get(name, "")):
                if lexeme["lookahead"] or lexeme["macro"]:
                    break
                if lexeme["bar"]:
                    totals.append(0)
                elif lexeme["string"]:
                    totals[-1] += len(lexeme["string"]) - 2
                elif lexeme["name"] and (count := int(lexeme["low"] or 1)):
                    totals[-1] += count * measure(lexeme["name"])
            lengths[name] = min(totals)
        return lengths[name]

    # Rules are mostly printed before those that they use, so this order recurses least.
    return max(filter(math.isfinite, map(measure, reversed(bodies))))

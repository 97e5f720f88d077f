"""How deeply a grammar's text nests, found before anything recurses into it."""

import re

from maskd.grammar.spec import Problem, Refused, Spec

_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_CLASS = r"\[(?:[^\]\\]++|\\.)*+\]?"
_JSON = re.compile(rf"{_STRING}|([\[{{])|([\]}}])", re.DOTALL)
_BRACKETS = {
    "json_schema": _JSON,
    "structural_tag": _JSON,
    "regex": re.compile(rf"\\.|{_CLASS}|(\()|(\))", re.DOTALL),
    "ebnf": re.compile(rf"{_STRING}|{_CLASS}|#[^\n]*|(\()|(\))", re.DOTALL),
    "lark": re.compile(rf"{_STRING}|(?://|#)[^\n]*|/(?:[^/\\\n]++|\\.)++/|([(\[{{])|([)\]}}])"),
}


def check(spec: Spec, limit: int) -> None:
    brackets, depth = _BRACKETS.get(spec.kind), 0
    if brackets is None or sum(map(spec.text.count, "([{")) <= limit:
        return
    for found in brackets.finditer(spec.text):
        depth += bool(found[1]) - bool(found[2])
        if depth > limit:
            line = spec.text.count("\n", 0, found.start()) + 1
            where = f"line {line}: " if spec.kind in ("ebnf", "lark") else ""
            reason = f"the grammar is nested too deeply: over {limit} levels (--max-nesting)"
            raise Refused(Problem(where + reason, cause="max-nesting", line=line if where else 0))

"""Reading a grammar file of either syntax."""

from maskd.grammar import cfg, parts
from maskd.grammar.parts import Part
from maskd.grammar.readers import gbnf
from maskd.grammar.readers.collapse import collapse
from maskd.grammar.readers.lark import rules as lark
from maskd.grammar.readers.source import Mistake, Read, Tokens, Vocabulary
from maskd.grammar.spec import Problem, Refused, Spec, read_json


def read(spec: Spec, vocabulary: Vocabulary | None) -> Read:
    """Without a vocabulary, the file is a tool's input, and may not name tokens.

    Raises Refused or Foreign.
    """

    def read_schema(text: str, name: str, line: int) -> Part:
        if vocabulary is None:
            raise Mistake(line, "a tool's input takes no %json")
        try:
            return parts.from_schema(read_json(text, "schema"), spec, name)
        except Refused as refusal:
            reason = f"{refusal.problem.reason} (in the %json on line {line})"
            raise Refused(refusal.problem._replace(reason=reason, line=line)) from None

    try:
        if spec.kind == "lark":
            found = lark.read(spec.text, vocabulary, read_schema)
        else:
            found = gbnf.read(spec.text, vocabulary)
    except Mistake as mistake:
        raise Refused(Problem(f"bad {spec.kind}: {mistake}", line=mistake.line)) from None
    # A terminal that took in its gaps would have a lexer's states for each of them.
    if not found.has_gaps or vocabulary is None:
        collapse(found.root, [*tokens_in(found.root), *[slot.rule for slot in found.slots]])
    return found


def tokens_in(root: cfg.Rule) -> list[Tokens]:
    return [rule for rule in cfg.reachable(root) if isinstance(rule, Tokens)]

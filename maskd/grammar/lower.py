"""Lowering a grammar of any kind. No schema reaches a library's own JSON Schema compiler."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from maskd.grammar import cfg, parts
from maskd.grammar.parts import Frame, Part
from maskd.grammar.readers import files, source, substring
from maskd.grammar.schema.lower import is_coarse
from maskd.grammar.spec import Problem, Refused, Spec, read_json
from maskd.grammar.tags import lower as tags
from maskd.grammar.tags.rules import to_frame
from maskd.grammar.tools import lower as tools

_STRING = r'"(?:[^"\\\n]|\\.)*"'
LARK_LEXEME = re.compile(rf"{_STRING}|//.*|#.*|/(?:[^/\\\n]|\\.)+/|<[^<>\s]+>|@\w+|(%json)\s*")
_EBNF_SKIPPED = r"(?:\s|#.*)*"
_EBNF_LEXEME = re.compile(
    rf"{_STRING}|\[(?:[^\]\\\n]|\\.)*\]|#.*"
    rf"|((?:::=|\||\((?!=))(?={_EBNF_SKIPPED}\|)|\|(?={_EBNF_SKIPPED}(?:\)|\Z|^[\w.\-]+\s*::=)))",
    re.MULTILINE,
)


class Lowered(NamedTuple):
    """For "rules", the grammar is its one part. The others' are in `text`, `tag` or `calls`.

    GBNF and Lark become a "file". They stay "ebnf" and "lark" if only a library can read them.
    """

    kind: Literal["rules", "file", "substring", "ebnf", "lark", "structural_tag", "tools"]
    parts: Sequence[Part] = ()
    text: str = ""
    tag: Any = None
    # The text in which it may name special tokens. JSON has none: it spells everything out.
    mentions: str = ""
    calls: Frame | None = None
    # For "ebnf" and "lark", the line and the extension that need a library.
    foreign: source.Foreign | None = None

    @property
    def tokens(self) -> list[source.Tokens]:
        """Where a file names tokens, and not text."""
        return files.tokens_in(self.frame().root) if self.kind == "file" else []

    def frame(self) -> Frame:
        """The rules around the parts.

        Not for "rules", "ebnf" or "lark". Raises Refused for a tag that only a library can follow.
        """
        if self.kind == "substring":
            return Frame(substring.rules(self.text), [])
        return self.calls or to_frame(self.tag, self.parts)

    def rules(self) -> cfg.Rule:
        """Rules over text alone. Raises Refused."""
        if self.kind in ("ebnf", "lark"):
            raise Refused("only its library can follow it")
        if self.tokens:
            raise Refused("it names tokens")
        return self.parts[0].root if self.kind == "rules" else self.frame().whole()


def lower(spec: Spec, setting: tools.Setting) -> Lowered:
    """Raises Refused."""
    match spec.kind:
        case "tools":
            frame, found, mentions = tools.lower(spec, setting)
            return Lowered("tools", found, mentions=mentions, calls=frame)
        case "json_schema":
            part = parts.from_schema(read_json(spec.text, "schema"), spec)
            return Lowered("rules", [part])
        case "regex":
            part = parts.from_regex(spec.text, is_coarse(spec))
            return Lowered("rules", [part], mentions=spec.text.replace("\\", ""))
        case "choice":
            return Lowered(
                "rules", [parts.from_choices(spec.choices)], mentions="\n".join(spec.choices)
            )
        case "substring":
            if not spec.text:
                raise Refused("a substring needs a text to quote from")
            return Lowered("substring", text=spec.text)
        case "ebnf" | "lark":
            return _lower_file(spec, setting)
    tag, found = tags.lower_tag(read_json(spec.text, "structural tag"), spec)
    mentions = "\n".join([tags.matched_text(tag), *{part.style.mentions for part in found}])
    return Lowered("structural_tag", found, tag=tag, mentions=mentions)


def _lower_file(spec: Spec, setting: tools.Setting) -> Lowered:
    try:
        root, mentions, slots, _ = files.read(spec, setting.vocabulary)
    except source.Foreign as foreign:
        text = source.normal(spec.text)
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            reason = f"bad {spec.kind}: line {line}: write the NUL as an escape"
            raise Refused(Problem(reason, line=line)) from None
        if spec.kind == "lark":
            return _lower_lark(text, spec)._replace(foreign=foreign)
        text = _fill_empty_alternatives(text)
        return Lowered("ebnf", text=text, mentions=text, foreign=foreign)
    found = [slot.part for slot in slots]
    return Lowered("file", found, mentions=mentions, calls=Frame(root, list(slots)))


def _fill_empty_alternatives(text: str) -> str:
    """llama.cpp's grammars may leave an alternative blank; xgrammar wants `""` there."""
    return _EBNF_LEXEME.sub(lambda found: found[0] + (' ""' if found[1] else ""), text)


def _lower_lark(text: str, spec: Spec) -> Lowered:
    found, pieces, done = list[Part](), [], 0
    position = 0
    while lexeme := LARK_LEXEME.search(text, position):
        position = lexeme.end()
        if lexeme[1]:
            try:
                position = json.JSONDecoder().raw_decode(text, lexeme.end())[1]
            except ValueError as error:
                raise Refused(f"bad lark: the schema after %json is not JSON: {error}") from None
            schema = read_json(text[lexeme.end() : position], "schema")
            found.append(parts.from_schema(schema, spec, f"maskd_part{len(found)}"))
            pieces += [text[done : lexeme.start()], "@" + found[-1].name]
            done = position
    text = "".join([*pieces, text[done:]])
    return Lowered("lark", found, text, mentions=text)

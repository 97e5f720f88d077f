"""Lowering a grammar of any kind. No schema reaches a library's own JSON Schema compiler."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from maskd.grammar import cfg, parts
from maskd.grammar.parts import Frame, Part
from maskd.grammar.spec import Refused, Spec, read_json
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
    """For "rules", the grammar is its one part. The others' are in `text`, `tag` or `calls`."""

    kind: Literal["rules", "ebnf", "lark", "structural_tag", "tools"]
    parts: Sequence[Part] = ()
    text: str = ""
    tag: Any = None
    # The text in which it may name special tokens. JSON has none: it spells everything out.
    mentions: str = ""
    calls: Frame | None = None

    def frame(self) -> Frame:
        """Of tools or a structural tag. Raises Refused for a tag that plain rules cannot hold."""
        return self.calls or to_frame(self.tag, self.parts)

    def rules(self) -> cfg.Rule:
        """Of anything but EBNF and Lark. Raises Refused."""
        return self.parts[0].root if self.kind == "rules" else self.frame().whole()


def lower(spec: Spec, setting: tools.Setting) -> Lowered:
    """Raises Refused."""
    match spec.kind:
        case "tools":
            frame, mentions = tools.lower(spec, setting)
            found = [slot.part for slot in frame.slots]
            return Lowered("tools", found, mentions=mentions, calls=frame)
        case "json_schema":
            part = parts.from_schema(read_json(spec.text, "schema"), spec)
            return Lowered("rules", [part])
        case "regex":
            return Lowered(
                "rules", [parts.from_regex(spec.text)], mentions=spec.text.replace("\\", "")
            )
        case "choice":
            return Lowered(
                "rules", [parts.from_choices(spec.choices)], mentions="\n".join(spec.choices)
            )
        case "substring":
            raise Refused("this daemon cannot compile a substring yet")
        case "ebnf":
            return Lowered("ebnf", text=_fill_empty_alternatives(spec.text), mentions=spec.text)
        case "lark":
            return _lower_lark(spec)
    tag, found = tags.lower_tag(read_json(spec.text, "structural tag"), spec)
    mentions = "\n".join([tags.matched_text(tag), *{part.style.mentions for part in found}])
    return Lowered("structural_tag", found, tag=tag, mentions=mentions)


def _fill_empty_alternatives(text: str) -> str:
    """llama.cpp's grammars may leave an alternative blank; xgrammar wants `""` there."""
    return _EBNF_LEXEME.sub(lambda found: found[0] + (' ""' if found[1] else ""), text)


def _lower_lark(spec: Spec) -> Lowered:
    text, found, pieces, done = spec.text, list[Part](), [], 0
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

"""Mending the tags that engines make for XML-style tool calls, where they miss the template."""

from typing import Any

from maskd.grammar.arguments.styles import DSML, MIMO, QWEN, STYLES

_XML = [name for name, style in STYLES.items() if style.syntax == "xml"]
_MIMO_END = "</function></tool_call>"
# What a style's parser takes for the start of a call, though the usual trigger misses it.
_BARE_CALLS = {
    "qwen_xml": "<function=",
    "minimax_xml": "<invoke name=",
    "deepseek_xml": f"<{DSML}invoke",
    "deepseek_v4_1_xml": f"<{DSML} invoke",
}
_QWEN_TRIGGER, _QWEN_MARKER = "<tool_call>\n<function=", "<tool_call>"


def style_of(node: dict[str, Any]) -> Any:
    return QWEN.name if node.get("type") == "qwen_xml_parameter" else node.get("style", "json")


def mend(node: dict[str, Any]) -> dict[str, Any]:
    match node:
        case {"content": {"json_schema": _} as content, "end": end} if style_of(content) in _XML:
            if end == _MIMO_END and content.get("style") == QWEN.name:
                # MiMo shares the style's name, but its parser trims no newline from a value.
                return node | {"content": content | {"style": MIMO.name}}
            # The arguments end in free whitespace. With none of them, it is written only once.
            return node | {"end": _trimmed(end)}
        case {"triggers": [str(trigger)], "tags": list(tags)} if bare := _bare_call(tags):
            trigger = _QWEN_MARKER if trigger == _QWEN_TRIGGER else trigger
            excludes = node.get("excludes") or []
            if bare not in trigger and trigger not in bare and isinstance(excludes, list):
                return node | {"triggers": [trigger], "excludes": [*excludes, bare]}
    return node


def _trimmed(end: Any) -> Any:
    if isinstance(end, list):
        return list(map(_trimmed, end))
    return end.lstrip(" \t\n\r") or end if isinstance(end, str) else end


def _bare_call(node: Any) -> str:
    """The text that starts a bare call, in the style of the first schema within."""
    if isinstance(node, dict) and "json_schema" in node:
        return _BARE_CALLS.get(str(style_of(node)), "")
    inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return next(filter(None, map(_bare_call, inner)), "")

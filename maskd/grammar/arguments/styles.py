"""How each model family writes arguments, as its chat template does and its parser reads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from maskd.grammar.markers import any_of, is_clear, loosely
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re

KINDS = ("string", "number", "boolean", "null", "array", "object")
GEMMA_QUOTE = '<|"|>'
DSML = "\uff5cDSML\uff5c"
M3 = "]<]minimax[>["

_NEWLINE = a.literal("\n")


@dataclass(frozen=True)
class Style:
    """In XML, a member is: open, its key, key_end, head, pad, its value, pad, close, gap."""

    name: str
    syntax: Literal["json", "gemma", "python", "xml"] = "xml"
    # Text that a parser would act on, so that no key or value may hold it.
    markers: Re = a.NOTHING
    open: str = ""
    key_end: str = ""
    # For each of KINDS. Empty if no type is written.
    heads: tuple[str, ...] = ()
    # What a parser trims from both ends of a value, once.
    pad: str = ""
    close: str = ""
    # The whitespace after a member, in place of members, and between key_end and value_open.
    gap: Re = a.EMPTY
    if_empty: Re = a.EMPTY
    value_open: str = ""
    # What begins an array's item, where containers are XML too. Otherwise they are JSON.
    item: str = ""
    # The key comes again after `close`, and then ">".
    repeats_key: bool = False
    # The template prints Python's True and False.
    python_booleans: bool = False
    # Characters that would end a key early. With `entities`, a key has XML's escapes instead.
    unsafe: str = ""
    entities: str = ""

    @property
    def mentions(self) -> str:
        """The text in which it names special tokens."""
        quote = GEMMA_QUOTE if self.syntax == "gemma" else ""
        return "\n".join([self.open, self.key_end, self.value_open, *self.heads, self.close, quote])

    def avoiding(self, texts: Iterable[str]) -> "Style":
        # A text that holds a known marker adds nothing, but could make the language harder.
        new = any_of(text for text in texts if is_clear(text, self.markers))
        return self if new is a.NOTHING else replace(self, markers=a.alt(self.markers, new))

    @cached_property
    def as_json(self) -> "Style":
        """JSON that keeps clear of the same markers."""
        return replace(JSON, markers=self.markers)


def escaped(text: str, characters: str) -> str:
    names = {"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"}
    return text.translate({ord(char): names[char] for char in characters})


def _deepseek(name: str, space: str) -> Style:
    return Style(
        name,
        markers=any_of([f"<{DSML}", f"</{DSML}"]),
        open=f'<{DSML}{space}parameter name="',
        key_end='" string="',
        heads=('true">', *['false">'] * 5),
        close=f"</{DSML}{space}parameter>",
        gap=_NEWLINE,
        if_empty=a.optional(_NEWLINE),
        unsafe='"',
    )


JSON = Style("json", "json")
PYTHON = Style("python", "python")
GEMMA = Style(
    "gemma",
    "gemma",
    any_of([GEMMA_QUOTE, "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>"]),
    unsafe=":{},",
)
QWEN = Style(
    "qwen_xml",
    markers=a.alt(
        loosely("<", "parameter", "="),
        loosely("<", "/", "parameter", ">"),
        any_of(["<function=", "</function>", "<tool_call>", "</tool_call>"]),
    ),
    open="<parameter=",
    key_end=">",
    pad="\n",
    close="</parameter>",
    gap=_NEWLINE,
    if_empty=a.optional(_NEWLINE),
    python_booleans=True,
    unsafe="<>",
)
MIMO = replace(QWEN, name="mimo_xml", pad="", gap=a.EMPTY, if_empty=a.EMPTY)
MINIMAX = Style(
    "minimax_xml",
    markers=a.alt(
        loosely("<", "parameter", "name", "="),
        loosely("<", "/", "parameter", ">"),
        any_of(["<invoke name=", "</invoke>", "<minimax:tool_call>", "</minimax:tool_call>"]),
    ),
    open='<parameter name="',
    key_end='">',
    close="</parameter>",
    gap=_NEWLINE,
    if_empty=a.optional(_NEWLINE),
    unsafe='"',
)
MINIMAX_M3 = Style(
    "minimax_m3_xml",
    # The marker's end is enough. Unlike the whole marker, it has its first character only once.
    markers=a.literal(M3[1:]),
    open=f"{M3}<",
    key_end=">",
    close=f"{M3}</",
    item=f"{M3}<item>",
    repeats_key=True,
    unsafe="<>/",
)
DEEPSEEK = _deepseek("deepseek_xml", "")
DEEPSEEK_V4_1 = _deepseek("deepseek_v4_1_xml", " ")
GLM = Style(
    "glm_xml",
    markers=any_of(
        f"<{end}{name}>" for name in ("tool_call", "arg_key", "arg_value") for end in ("", "/")
    ),
    open="<arg_key>",
    key_end="</arg_key>",
    value_open="<arg_value>",
    close="</arg_value>",
    # GLM-4.5 writes the newlines, and GLM-4.7 does not.
    gap=a.optional(_NEWLINE),
)
COHERE = Style(
    "cohere_xml",
    markers=any_of(["<cofl:", "</cofl:"]),
    open='<cofl:value name="',
    key_end='" type="',
    heads=('raw">', *['json">'] * 3, 'list">', 'dict">'),
    close="</cofl:value>",
    item='<cofl:value type="',
    entities='&"<>',
)
KIMI_K3 = Style(
    "kimi_k3_xml",
    markers=any_of(["<|open|>", "<|close|>", "<|sep|>"]),
    open='<|open|>argument key="',
    key_end='" type="',
    heads=tuple(f'{kind}"<|sep|>' for kind in KINDS),
    close="<|close|>argument<|sep|>",
    entities='&"',
)

_XML = (QWEN, MIMO, MINIMAX, MINIMAX_M3, DEEPSEEK, DEEPSEEK_V4_1, GLM, COHERE, KIMI_K3)
# Those that a structural tag may name.
STYLES = {style.name: style for style in (JSON, GEMMA, *_XML)}

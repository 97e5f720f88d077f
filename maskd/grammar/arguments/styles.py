"""How each model family writes arguments, as its chat template does and its parser reads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from maskd._memo import FEW, remember
from maskd.grammar.arguments import misreading
from maskd.grammar.arguments.misreading import CDATA, FAITHFUL, Misreading
from maskd.grammar.markers import any_of, is_clear, loosely
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re

KINDS = ("string", "number", "boolean", "null", "array", "object")
GEMMA_QUOTE = '<|"|>'
DSML = "\uff5cDSML\uff5c"
GCML = "\uff5cGCML\uff5c"
M3 = "]<]minimax[>["

_NEWLINE = a.literal("\n")
_HUNYUAN = "hunyuan_xml"
_GLM_TAGS = "arg_key", "arg_value", "tool_call"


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
    pad_is_optional: bool = False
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
    # In Gemma's syntax, what stands on both sides of a string.
    quote: str = ""
    # Its parser takes no whitespace but the template's.
    is_rigid: bool = False
    misreading: Misreading = FAITHFUL
    # The parser converts a string to another type that the schema names, though written as one.
    is_coerced: bool = False
    # In Python's syntax, the parser reads a parameter that has a keyword's name.
    takes_keywords: bool = False

    @property
    def mentions(self) -> str:
        """The text in which it names special tokens."""
        tags = self.open, self.key_end, self.value_open, *self.heads, self.close, self.quote
        return "\n".join([*tags, *CDATA * (self.misreading.escape == "cdata")])

    def avoiding(self, texts: Iterable[str]) -> "Style":
        # A text that holds a known marker adds nothing, but could make the language harder.
        new = any_of(text for text in texts if is_clear(text, self.markers))
        return self if new is a.NOTHING else replace(self, markers=a.alt(self.markers, new))

    @cached_property
    def as_json(self) -> "Style":
        """JSON that keeps clear of the same markers."""
        markers = a.alt(self.markers, self.misreading.in_json)
        return replace(JSON, markers=markers, is_coerced=self.is_coerced)


def escaped(text: str, characters: str) -> str:
    names = {"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"}
    return text.translate({ord(char): names[char] for char in characters})


def _deepseek(name: str, prefix: str, space: str = "") -> Style:
    return Style(
        name,
        markers=any_of([f"<{prefix}", f"</{prefix}"]),
        open=f'<{prefix}{space}parameter name="',
        key_end='" string="',
        heads=('true">', *['false">'] * 5),
        close=f"</{prefix}{space}parameter>",
        gap=_NEWLINE,
        if_empty=a.optional(_NEWLINE),
        unsafe='"',
        is_coerced=prefix == DSML,
    )


def _named(name: str, tag: str, *others: str) -> Style:
    """`<tag name="key">value</tag>`. The others are markers."""
    return Style(
        name,
        markers=any_of([f"<{tag}", f"</{tag}>", *others]),
        open=f'<{tag} name="',
        key_end='">',
        close=f"</{tag}>",
        gap=a.optional(_NEWLINE),
        unsafe='"<>',
    )


def _paired(name: str, key: str, value: str, *others: str) -> Style:
    """`<key>key</key><value>value</value>`. The other tags are markers."""
    tags = key, value, *others
    return Style(
        name,
        markers=any_of(f"<{end}{each}>" for each in tags for end in ("", "/")),
        open=f"<{key}>",
        key_end=f"</{key}>",
        value_open=f"<{value}>",
        close=f"</{value}>",
        # GLM-4.5 writes the newlines, and GLM-4.7 does not.
        gap=a.optional(_NEWLINE),
    )


@remember(FEW)
def hunyuan(suffix: str) -> Style:
    """Each of its tokenizers may end these tags with a suffix of its own."""
    return _paired(_HUNYUAN + suffix, *[tag + suffix for tag in _GLM_TAGS])


JSON = Style("json", "json")
COERCED_JSON = replace(JSON, is_coerced=True)
PYTHON = Style("python", "python")
GEMMA = Style(
    "gemma",
    "gemma",
    any_of([GEMMA_QUOTE, "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>"]),
    unsafe=":",
    quote=GEMMA_QUOTE,
    is_coerced=True,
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
    is_coerced=True,
)
MIMO = replace(QWEN, name="mimo_xml", pad="", gap=a.optional(_NEWLINE), if_empty=a.EMPTY)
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
    is_coerced=True,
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
    is_coerced=True,
)
DEEPSEEK = _deepseek("deepseek_xml", DSML)
DEEPSEEK_V4_1 = _deepseek("deepseek_v4_1_xml", DSML, " ")
GLM = replace(_paired("glm_xml", *_GLM_TAGS), is_coerced=True)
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

_DECODES = Misreading(changes=misreading.QUOTED, loses=misreading.OTHER_JSON, escape="json")
_TRIMS = Misreading(misreading.SPACES)
_NULL = Misreading(loses=misreading.NULL)

FUNCTION_GEMMA = Style(
    "functiongemma",
    "gemma",
    a.literal("<escape>"),
    unsafe=":{},[]",
    quote="<escape>",
    is_rigid=True,
    misreading=_DECODES,
)
GIGACHAT = _deepseek("gigachat_xml", GCML)
K2 = _paired("k2_xml", *[f"ifm|{tag}" for tag in (*_GLM_TAGS, "arg_type")])
STEP3 = replace(_named("step3_xml", "steptml:parameter", "</steptml:invoke>"), misreading=_TRIMS)
_ATEM = _named("muse_xml", "atem:parameter", "<atem:invoke", "</atem:invoke>")
MUSE = replace(_ATEM, is_coerced=True)
MUSE_GLIMMER = replace(_ATEM, name="muse_glimmer_xml", misreading=_DECODES)
DOTS = replace(
    MINIMAX,
    name="dots_xml",
    pad="\n",
    pad_is_optional=True,
    gap=a.optional(_NEWLINE),
    unsafe='"<>',
    misreading=replace(_TRIMS, loses=misreading.NULL),
    is_coerced=False,
)
MINICPM = replace(
    _named("minicpm_xml", "param", "<function", "</function>"),
    python_booleans=True,
    unsafe="\"'<>",
    misreading=replace(
        _TRIMS,
        shortens=misreading.ENTITY,
        loses=a.cat(a.literal(CDATA[0]), a.ANYTHING),
        escape="cdata",
        in_json=a.alt(misreading.ENTITY, a.literal(CDATA[0])),
    ),
)

# As SGLang's parsers read them.
SGLANG_QWEN = replace(QWEN, name="sglang_qwen_xml", misreading=_NULL)
SGLANG_QWEN4 = replace(
    QWEN,
    name="sglang_qwen4_xml",
    # It reads by lines, so even free text needs the newlines around it.
    key_end=">\n",
    pad="",
    close="\n</parameter>",
    is_rigid=True,
    misreading=Misreading("\r", shortens=a.literal("\r\n")),
)
SGLANG_MIMO = replace(
    MIMO,
    name="sglang_mimo_xml",
    misreading=replace(_NULL, shortens=misreading.ENTITY, in_json=misreading.ENTITY),
)
SGLANG_GLM = replace(
    GLM, name="sglang_glm_xml", misreading=Misreading(changes=misreading.QUOTED, escape="json")
)
_GUESSES = Misreading(
    changes=misreading.QUOTED,
    loses_in_unions=a.alt(misreading.OTHER_JSON, misreading.OTHER_PYTHON),
)
SGLANG_K2 = replace(K2, name="sglang_k2_xml", misreading=_GUESSES)
SGLANG_POOLSIDE = replace(GLM, name="sglang_poolside_xml", misreading=_GUESSES)
SGLANG_MINIMAX = replace(
    MINIMAX,
    name="sglang_minimax_xml",
    misreading=Misreading(
        "\n", loses=a.alt(misreading.NULL, patterns.whole("[nN]([oO][nN][eE]|[iI][lL])"))
    ),
)
SGLANG_STEP3 = replace(STEP3, name="sglang_step3_xml", markers=a.literal("<"))
SGLANG_M3 = replace(
    MINIMAX_M3, name="sglang_m3_xml", misreading=replace(_TRIMS, loses_in_unions=a.EMPTY)
)
SPARK = replace(GLM, name="spark_xml", gap=a.EMPTY, is_rigid=True, misreading=_NULL)
ERNIE = replace(DOTS, name="ernie_xml", misreading=Misreading("\n"))
XING = replace(
    _paired("xing_xml", "param_key", "param_value", "tool_call"),
    misreading=replace(_GUESSES, trims=misreading.SPACES),
)

_OTHERS = (
    *(PYTHON, FUNCTION_GEMMA, GIGACHAT, K2, STEP3, MUSE, MUSE_GLIMMER, DOTS, MINICPM, SPARK, ERNIE),
    *(XING, SGLANG_QWEN, SGLANG_QWEN4, SGLANG_MIMO, SGLANG_GLM, SGLANG_K2, SGLANG_POOLSIDE),
    *(SGLANG_MINIMAX, SGLANG_M3, SGLANG_STEP3),
)
_BY_NAME = STYLES | {style.name: style for style in _OTHERS}


def named(name: str) -> Style:
    """For a process that has only the name of a grammar's style."""
    return hunyuan(name.removeprefix(_HUNYUAN)) if name.startswith(_HUNYUAN) else _BY_NAME[name]

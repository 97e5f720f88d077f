"""The specification's formats and pydantic's, as regular languages.

Each has a narrow reading, of texts that validators agree are valid, and a wide one that holds
every valid text. The wide one serves where a format must not match.
"""

from functools import cache

from maskd.grammar.regular import algebra, patterns

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,32}})?([zZ]|[+-]{_CLOCK})"
_N = r"\d{1,32}"
_DURATION_TIME = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION_DATE = f"({_N}D|{_N}M({_N}D)?|{_N}Y({_N}M({_N}D)?)?)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4_PREFIX, _IPV6_PREFIX = r"(3[0-2]|[12]?\d)", r"(12[0-8]|1[01]\d|[1-9]?\d)"


def _ipv6() -> str:
    last_two = f"({_GROUP}:{_GROUP}|{_IPV4})"
    options = [f"({_GROUP}:){{6}}{last_two}", f"::({_GROUP}:){{5}}{last_two}"]
    for after in range(7):
        tail = ["", _GROUP][after] if after < 2 else f"({_GROUP}:){{{after - 2}}}{last_two}"
        options.append(f"(({_GROUP}:){{0,{6 - after}}}{_GROUP})?::{tail}")
    return f"({'|'.join(options)})"


def _label(length: int) -> str:
    """No hyphen at an end, nor two at the third place, which announce an encoding."""
    edge, inner = "[A-Za-z0-9]", "[A-Za-z0-9-]"
    third_and_on = f"({inner}|({edge}{inner}|-{edge}){inner}{{0,{length - 5}}})"
    return f"{edge}(({inner}{third_and_on}?)?{edge})?"


def _host(dots: int) -> str:
    """Few long labels or many short ones: either way under 254 characters, with no counter."""
    return rf"({_label(63)}(\.{_label(63)}){{{dots},2}}|{_label(30)}(\.{_label(30)}){{3,7}})"


def _uri(letters: str, relative: bool) -> str:
    def one(extra: str) -> str:
        return rf"([A-Za-z0-9._~!$&'()*+,;={letters}{extra}-]|%{_HEX}{_HEX})"

    path = one(":@/")
    authority = rf"//({one(':')}*@)?(\[{_ipv6()}\]|{one('')}*)(:\d{{0,5}})?(/{path}*)?"
    end = rf"(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"
    absolute = rf"[A-Za-z][A-Za-z0-9+.-]*:({authority}|/?({one(':@')}{path}*)?)"
    if not relative:
        return absolute + end
    return f"({absolute}|{authority}|/({one(':@')}{path}*)?|{one('@')}+(/{path}*)?|){end}"


def _regex(depth: int) -> str:
    """Syntax that ECMA-262 and Python share, with groups nested to a fixed depth."""
    escape = r"\\[dDwWsSnrt^$.*+?()\[\]{}|\\/]"
    span = "[0-4]-[5-9]|[01]-[1-4]|a-[a-z]|[a-z]-z|A-[A-Z]|[A-Z]-Z"
    char_class = rf"\[\^?([^\\\[\]^\n-]|{escape}|\\-|{span})+-?\]"
    atom = rf"[^\\^$*+?()\[\]{{}}|\n]|{escape}|{char_class}"
    if depth:
        atom += rf"|\((\?:)?{_regex(depth - 1)}\)"
    count = r"\{(\d{1,3},?|[0-4],[4-9]|\d,[1-9]\d{1,2})\}"
    return rf"(({atom})(([*+?]|{count})\??)?|[\^$|]|\\b)*"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv4_network() -> str:
    """No bit is set past the prefix."""
    options = [f"{_IPV4}(/32)?"]
    for prefix in range(32):
        whole, bits = divmod(prefix, 8)
        split = "|".join(map(str, range(0, 256, 256 >> bits)))
        options.append(rf"({_OCTET}\.){{{whole}}}({split})(\.0){{{3 - whole}}}/{prefix}")
    return f"({'|'.join(options)})"


def _ipv6_network() -> str:
    """Whole groups and then `::`, with a prefix that covers them but for their trailing zeros."""
    options = [f"{_ipv6()}(/128)?", f"::/{_IPV6_PREFIX}"]
    for groups in range(1, 8):
        for spare in range(16):
            zeros, bits = divmod(spare, 4)
            digit = f"[{'0123456789abcdef'[:: 1 << bits]}]" if bits else _HEX
            last = f"{_HEX}{{0,{3 - zeros}}}{digit}{'0' * zeros}"
            prefixes = range(16 * groups - spare, 16 * groups - spare + 1 if spare else 129)
            options.append(f"({_GROUP}:){{{groups - 1}}}{last}::/({'|'.join(map(str, prefixes))})")
    return f"({'|'.join(options)})"


def _base64(extra: str) -> str:
    digit = f"[A-Za-z0-9{extra}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
# Either form of the local part stays within 64 characters.
_EMAIL = (
    rf"({_ATOM}{{1,64}}|{_ATOM}{{1,31}}\.{_ATOM}{{1,31}}|{_ATOM}{{1,15}}(\.{_ATOM}{{1,15}}){{2,3}})"
)
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9]\d{0,2}|\*)?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_UNICODE = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_ANY = r"[\s\S]*"
_WITH_SCHEME = f"[A-Za-z][A-Za-z0-9+.-]*:{_ANY}"
_WIDE_DATE, _WIDE_TIME = r"\d{4}-\d\d-\d\d", rf"\d\d:\d\d:\d\d{_ANY}"

_FORMATS = {
    "date": (_DATE, _WIDE_DATE),
    "time": (_TIME, _WIDE_TIME),
    "date-time": (f"{_DATE}[tT]{_TIME}", f"{_WIDE_DATE}[tT ]{_WIDE_TIME}"),
    "duration": (f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|{_N}W)", f"[+-]?P{_ANY}"),
    "email": (f"{_EMAIL}@{_host(1)}", f"{_ANY}@{_ANY}"),
    "idn-email": (f"{_EMAIL}@{_host(1)}", f"{_ANY}@{_ANY}"),
    "hostname": (_host(0), "[^ /:@]+"),
    "idn-hostname": (_host(0), "[^ /:@]+"),
    "ipv4": (_IPV4, r"\d+\.\d+\.\d+\.\d+"),
    "ipv6": (_ipv6(), "[0-9a-fA-F.]*:[0-9a-fA-F.:]*"),
    "uri": (_uri("", False), _WITH_SCHEME),
    "uri-reference": (_uri("", True), "[^ ]*"),
    "iri": (_uri(_UNICODE, False), _WITH_SCHEME),
    "iri-reference": (_uri(_UNICODE, True), "[^ ]*"),
    "uri-template": (_TEMPLATE, _ANY),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", "[0-9a-fA-F-]{36,}"),
    "json-pointer": (_POINTER, _POINTER),
    "relative-json-pointer": (f"(0|[1-9][1-9]{{0,8}})(#|{_POINTER})", rf"\d{_ANY}"),
    "regex": (_regex(2), _ANY),
}
_INTERFACES = f"{_IPV4}(/{_IPV4_PREFIX})?", f"{_ipv6()}(/{_IPV6_PREFIX})?"
_ADDRESS = f"{_EMAIL}@{_host(1)}"
_NAME = "[A-Za-z0-9_'\xc0-\xd6\xd8-\xf6\xf8-\u024f-]{1,32}"
# Validators pass over these, so any text may match them.
_PYDANTIC = {
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipv4interface": _INTERFACES[0],
    "ipv6interface": _INTERFACES[1],
    "ipvanyinterface": "|".join(_INTERFACES),
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "name-email": f"{_ADDRESS}|({_NAME} ){{1,6}}<{_ADDRESS}>",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": rf"-?{_N}(\.{_N}|/[1-9]\d{{0,31}})?",
}
_FORMATS |= {name: (narrow, _ANY) for name, narrow in _PYDANTIC.items()}
NAMES = frozenset(_FORMATS)


@cache
def language(name: str, wide: bool) -> algebra.Re | None:
    """None for a format that is only an annotation."""
    return patterns.whole(_FORMATS[name][wide]) if name in _FORMATS else None

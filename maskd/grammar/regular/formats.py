"""The specification's formats and pydantic's, as regular languages.

Each has a narrow reading, of texts that validators agree are valid, and a wide one that holds
every valid text. The wide one serves where a format must not match.
"""

import string
from collections.abc import Callable
from functools import cache, partial

from maskd.grammar.regular import addresses, algebra, patterns

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_OFFSET = f"([zZ]|[+-]{_CLOCK})"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,32}})?{_OFFSET}"
_N = r"\d{1,32}"
_SECONDS = rf"{_N}(\.\d{{1,9}})?S"
# As in ISO 8601, a unit may be skipped, and seconds may have a fraction.
_DURATION_TIME = f"T({_N}H({_N}M)?({_SECONDS})?|{_N}M({_SECONDS})?|{_SECONDS})"
_DURATION_DATE = f"({_N}D|{_N}M({_N}D)?|{_N}Y({_N}M)?({_N}D)?)"
_DURATION = f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|{_N}W)"
_LOCAL_TIME = rf"{_CLOCK}(:[0-5]\d(\.\d{{1,32}})?)?"
_ZONE = r"([zZ]|[+-]([01]\d|2[0-3]):?[0-5]\d)"
_PORT = r"(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"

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


def _uri(letters: str, relative: bool) -> str:
    """With `letters` it is an IRI."""

    def one(extra: str) -> str:
        return rf"([A-Za-z0-9._~!$&'()*+,;={letters}{extra}-]|%{_HEX}{_HEX})"

    path, private = one(":@/"), "\ue000-\uf8ff" * bool(letters)
    # In an IRI, jsonschema takes no shortened address.
    ipv6 = f"({_GROUP}:){{7}}{_GROUP}" if letters else _ipv6()
    future = rf"v{_HEX}+\.[A-Za-z0-9._~!$&'()*+,;=:-]+"
    authority = rf"//({one(':')}*@)?(\[({ipv6}|{future})\]|{one('')}*)(:\d*)?(/{path}*)?"
    end = rf"(\?{one(f':@/?{private}')}*)?(#{one(':@/?')}*)?"
    absolute = rf"[A-Za-z][A-Za-z0-9+.-]*:({authority}|/?({one(':@')}{path}*)?)"
    if not relative:
        return absolute + end
    return f"({absolute}|{authority}|/({one(':@')}{path}*)?|{one('@')}+(/{path}*)?|){end}"


def _url(is_http: bool) -> str:
    """pydantic reads a URL as browsers do, so after the host nearly anything may come."""
    letter, text = f"A-Za-z_{patterns.LETTERS}-", r"[^\x00-\x1f]*"
    # A name that ends in a number would be read as an address.
    name = rf"([0-9{letter}]+\.)*\d*[{letter}][0-9{letter}]*\.?"
    user = r"([A-Za-z0-9._~!$&'()*+,;=:%-]*@)?"
    located = rf"//{user}(\[{_ipv6()}\]|{_IPV4}|{name})(:{_PORT})?([/?#]{text})?"
    if is_http:
        return f"(?i:https?):{located}"
    scheme, needs_a_host = "[A-Za-z][A-Za-z0-9+.-]*", "(?i:https?|wss?|ftp):"
    return rf"{scheme}:{located}|(?!{needs_a_host}){scheme}:(///|/?[^/\\\x00-\x20]){text}"


def _timedelta() -> str:
    """ISO 8601 with a fraction on any last unit, or as Python prints one."""

    def units(letters: str) -> str:
        whole = [rf"(\d{{1,6}}{letter})?" for letter in letters]
        last = [rf"\d{{1,6}}(\.\d{{1,9}})?{letter}" for letter in letters]
        return "|".join("".join(whole[:n]) + end for n, end in enumerate(last))

    days = "".join(rf"(\d{{1,6}}{letter})?" for letter in "YMWD")
    clock = rf"(\d{{1,6}} days?, )?{_CLOCK}:[0-5]\d(\.\d{{1,9}})?|\d{{1,4}}:[0-5]\d:[0-5]\d"
    return f"-?(P({units('YMWD')}|{days}T({units('HMS')}))|{clock})"


def _ascending(symbols: str, between: str) -> str:
    """Two of them, the second no earlier than the first."""
    return "|".join(f"{first}{between}[{first}-{symbols[-1]}]" for first in symbols)


def _regex(depth: int, is_coarse: bool) -> str:
    """Syntax that ECMA-262 and Python share, with groups nested to a fixed depth."""
    coded = f"x{_HEX}{{2}}|u{_HEX}{{4}}"
    escape = rf"\\([dDwWsSnrtfv -/:-@\[-`{{-~]|{coded})"
    runs = string.digits, string.ascii_lowercase, string.ascii_uppercase
    others = "[ !]-~|\u0430-\u044f|\u0410-\u042f|\u4e00-[\u9fa5-\u9fff]"
    span = "|".join([*[_ascending(run, "-") for run in runs], others])
    if is_coarse:
        span = "[0-4]-[5-9]|[01]-[1-4]|a-[a-z]|[a-z]-z|A-[A-Z]|[A-Z]-Z"
    member = rf"[^\\\[\]^\n-]|{escape}|{span}"
    char_class = rf"\[\^?-?({member})({member}|[\[^])*-?\]"
    atom = rf"[^\\^$*+?()\[\]{{}}|\n]|{escape}|{char_class}"
    if depth:
        atom += rf"|\((\?[:=!])?{_regex(depth - 1, is_coarse)}\)"
    pairs = rf"{_ascending(string.digits, ',')}|\d,[1-9]\d{{1,3}}|[1-9]\d,[1-9]\d{{2,3}}"
    tens = [rf"{n}\d,[{n + 1}-9]\d" for n in range(1, 9)]
    tens += [f"{n}{m},{n}[{m}-9]" for n in range(1, 10) for m in range(10)]
    count = rf"\{{(\d{{1,4}},?|{pairs}|{'|'.join(tens)})\}}"
    if is_coarse:
        count = r"\{(\d{1,3},?|[0-4],[4-9]|\d,[1-9]\d{1,2})\}"
    return rf"(({atom})(([*+?]|{count})\??)?|[\^$|]|\\[bB])*"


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


_POINTER = "(/([^/~]|~[01])*)*"
_UNICODE = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_VARIABLE_NAME = f"([A-Za-z0-9_]|%{_HEX}{_HEX})*[A-Za-z0-9_]"
_VARIABLE = rf"[A-Za-z0-9_]({_VARIABLE_NAME})?(\.{_VARIABLE_NAME})*(:[1-9]\d{{0,2}}|\*)?"
_EXPANSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"
_TEMPLATE = rf"([!#$&-;=?-\[\]_a-z~{_UNICODE}]|%{_HEX}{_HEX}|{_EXPANSION})*"
_LITERAL = f"{_IPV4}|IPv6:{_ipv6()}"
_ANY = r"[\s\S]*"
_WITH_SCHEME = f"[A-Za-z][A-Za-z0-9+.-]*:{_ANY}"
_WIDE_DATE, _WIDE_TIME = r"\d{4}-\d\d-\d\d", rf"\d\d:\d\d:\d\d{_ANY}"

# A pattern, or what makes the language, given whether it is to be coarse.
_Narrow = str | Callable[[bool], algebra.Re]

_FORMATS: dict[str, tuple[_Narrow, str]] = {
    "date": (_DATE, _WIDE_DATE),
    "time": (_TIME, _WIDE_TIME),
    "date-time": (f"{_DATE}[tT]{_TIME}", f"{_WIDE_DATE}[tT ]{_WIDE_TIME}"),
    "duration": (_DURATION, f"[+-]?P{_ANY}"),
    "email": (partial(addresses.address, literal=_LITERAL), f"{_ANY}@{_ANY}"),
    "idn-email": (partial(addresses.international_address, literal=_LITERAL), f"{_ANY}@{_ANY}"),
    "hostname": (addresses.host, "[^ /:@]+"),
    "idn-hostname": (addresses.international_host, "[^ /:@]+"),
    "ipv4": (_IPV4, r"\d+\.\d+\.\d+\.\d+"),
    "ipv6": (_ipv6(), "[0-9a-fA-F.]*:[0-9a-fA-F.:]*"),
    "uri": (_uri("", False), _WITH_SCHEME),
    "uri-reference": (_uri("", True), "[^ ]*"),
    "iri": (_uri(_UNICODE, False), _WITH_SCHEME),
    "iri-reference": (_uri(_UNICODE, True), "[^ ]*"),
    "uri-template": (_TEMPLATE, _ANY),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", "[0-9a-fA-F-]{36,}"),
    "json-pointer": (_POINTER, _POINTER),
    "relative-json-pointer": (f"(0|[1-9]{{1,9}}0?)(#|{_POINTER})", rf"\d{_ANY}"),
    "regex": (lambda coarse: patterns.whole(_regex(2 if coarse else 4, coarse)), _ANY),
}
_INTERFACES = f"{_IPV4}(/{_IPV4_PREFIX})?", f"{_ipv6()}(/{_IPV6_PREFIX})?"
_NAME = "[A-Za-z0-9_'\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0400-\u0481\u4e00-\u9fef-]+"


def _named_address(is_coarse: bool) -> algebra.Re:
    address = addresses.deliverable_address(is_coarse)
    name = patterns.whole(rf'(({_NAME} )+|"[^"\\\x00-\x1f]+" )<')
    return algebra.alt(address, algebra.cat(name, address, algebra.literal(">")))


# Validators pass over these, so any text may match them.
_PYDANTIC: dict[str, _Narrow] = {
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipv4interface": _INTERFACES[0],
    "ipv6interface": _INTERFACES[1],
    "ipvanyinterface": "|".join(_INTERFACES),
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "name-email": _named_address,
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": rf"-?{_N}(\.{_N}|/[1-9]\d{{0,31}})?",
}
# What pydantic takes for a type whose schema names the format that its name ends in.
_PYTHON: dict[str, _Narrow] = {
    "python-date-time": f"{_DATE}([tT ]{_LOCAL_TIME}{_ZONE}?)?",
    "python-naive-date-time": f"{_DATE}([tT ]{_LOCAL_TIME})?",
    "python-aware-date-time": f"{_DATE}[tT ]{_LOCAL_TIME}{_ZONE}",
    "python-time": f"{_LOCAL_TIME}{_ZONE}?",
    "python-naive-time": _LOCAL_TIME,
    "python-aware-time": _LOCAL_TIME + _ZONE,
    "python-duration": _timedelta(),
    "python-uuid": f"{_HEX}{{8}}((-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|{_HEX}{{24}})",
    "python-email": addresses.deliverable_address,
    "python-uri": _url(is_http=False),
    "python-http-uri": _url(is_http=True),
}
NAMES = frozenset(_FORMATS | _PYDANTIC)
_FORMATS |= {name: (narrow, _ANY) for name, narrow in (_PYDANTIC | _PYTHON).items()}
_LONGEST = {"hostname": addresses.MAX_HOST}
_LONGEST |= dict.fromkeys(("email", "idn-email", "python-email"), addresses.MAX_ADDRESS)


def is_known(name: object) -> bool:
    """False for a format that is only an annotation."""
    return isinstance(name, str) and name in _FORMATS


@cache
def narrow(name: str, is_coarse: bool = False) -> tuple[algebra.Re, int | None]:
    """The language, and a limit on length that goes with it. A coarse reading needs none."""
    given = _FORMATS[name][0]
    language = patterns.whole(given) if isinstance(given, str) else given(is_coarse)
    return language, None if is_coarse else _LONGEST.get(name)


def wide(name: str) -> algebra.Re:
    return patterns.whole(_FORMATS[name][1])

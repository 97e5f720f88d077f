"""A JSON Lines log of requests, summed up by schema. It is read a line at a time."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import maskd_client as mc
from maskd.cli.checking import report as one
from maskd.cli.checking.report import Checker, Report
from maskd.cli.checking.requests import Body, body_in, name_of
from maskd_client._api.specs import to_message

_LINES_NAMED = 5
_MAX_UNREADABLE = 20
# A status is that of the first kind of entry that the log has.
_STATUSES = ("refused", "text_rejected", "ok", "unconstrained")


def is_log(path: str) -> bool:
    """By its name, or because its first line is a request and more follows."""
    if Path(path).suffix.lower() in (".jsonl", ".ndjson"):
        return True
    try:
        with _opened(path) as file:
            first = list(itertools.islice(filter(str.strip, file), 2))
        return len(first) == 2 and body_in(json.loads(first[0])) is not None
    except (OSError, ValueError, RecursionError):
        return False


def check(checker: Checker, path: str) -> Report:
    entries, unreadable, unread = dict[bytes, Report](), list[Report](), 0
    try:
        for number, body in _requests(path):
            if isinstance(body, str):
                unread += 1
                unreadable += [{"line": number, "message": body}] * (unread <= _MAX_UNREADABLE)
                continue
            if (key := _key(checker, body)) not in entries:
                found = checker.request(body, walks=False)
                entries[key] = {"name": name_of(body), "requests": 0, "lines": [], **found}
            entry = entries[key]
            entry["requests"] += 1
            entry["lines"] += [number] * (entry["requests"] <= _LINES_NAMED)
    except (OSError, UnicodeError) as error:
        return one.unreadable(f"cannot read {path}: {getattr(error, 'strerror', error)}")
    if not entries and not unread:
        return one.unreadable(f"{path} is empty")
    schemas = sorted(entries.values(), key=lambda e: (_STATUSES.index(e["status"]), -e["requests"]))
    return {
        "status": "unreadable" if unread else schemas[0]["status"],
        "requests": sum(entry["requests"] for entry in schemas),
        "schemas": schemas,
        "unreadable_lines": unread,
        "unreadable": unreadable,
    }


def lines(report: Report, text: str | None) -> Iterator[tuple[str, str]]:
    """Each with its style."""
    path, schemas = report["file"], report["schemas"]
    for entry in schemas:
        if entry["status"] != "unconstrained" or entry["warnings"]:
            name = json.dumps(entry["name"], ensure_ascii=False) if entry["name"] else "unnamed"
            title = f"{path}:{entry['lines'][0]}: {name}, {_count(entry['requests'], 'request')}"
            yield from one.lines(title, entry, text)
    for each in report["unreadable"]:
        yield f"{path}:{each['line']}: unreadable: {each['message']}", "red"

    def requests(*statuses: str) -> int:
        return sum(entry["requests"] for entry in schemas if entry["status"] in statuses)

    grammars = sum(entry["status"] != "unconstrained" for entry in schemas)
    warned = sum(entry["requests"] for entry in schemas if one.has_warnings(entry))
    yield (
        f"{path}: {_count(report['requests'], 'request')} with {_count(grammars, 'grammar')}: "
        f"{requests('ok', 'text_rejected'):,} served, {requests('refused'):,} refused, "
        f"{requests('unconstrained'):,} unconstrained; {warned:,} with warnings"
        + f"; {_count(report['unreadable_lines'], 'line')} unreadable"
        * bool(report["unreadable"]),
        "bold",
    )


def _requests(path: str) -> Iterator[tuple[int, Body | str]]:
    """Each line's number, and its request or why it has none."""
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, body_in(json.loads(line)) or "it holds no request"
            except (ValueError, RecursionError) as error:
                yield number, f"it is not JSON: {getattr(error, 'msg', error)}"


def _opened(path: str) -> IO[str]:
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return open(path, encoding=encoding, errors="replace")


def _key(checker: Checker, body: Body) -> bytes:
    """Equal for the requests that would get one report."""
    found: Any
    try:
        spec, backend, warnings = checker.server.read(body)
        found = spec and to_message(spec, backend, False).SerializeToString(), warnings
    except (mc.GrammarError, mc.UsageError) as error:
        found = str(error)
    return hashlib.sha256(ascii((name_of(body), found)).encode()).digest()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"

"""Log lines with fields, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

# These fields hold only ids, names and hashes, never the text of a grammar or an output.
_FIELDS = ("request_id", "grammar", "cause", "tenant", "schema")
_MAX_ID_CHARS = 200


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return f"{_time(record)} maskd {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record))


def about(
    grammar_id: str, request_id: str = "", cause: str = "", tenant: str = "", schema: str = ""
) -> dict[str, str]:
    """The fields to pass as a log call's `extra`."""
    values = request_id[:_MAX_ID_CHARS], grammar_id[:12], cause, tenant, schema
    return dict(zip(_FIELDS, values, strict=True))


def set_up(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("maskd").setLevel(level.upper())


def _fields(record: logging.LogRecord) -> dict[str, str]:
    return {name: value for name in _FIELDS if (value := getattr(record, name, ""))}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")

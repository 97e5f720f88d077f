"""Reading text, JSON and YAML files as people save them."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from maskd.cli.errors import CommandError
from maskd.grammar.spec import Refused, read_json

_WORKBOOK = "a workbook or an archive, not text; save it as CSV UTF-8"
# By how such files start.
_NOT_TEXT = {
    b"PK\x03\x04": _WORKBOOK,
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"PAR1": "a Parquet file, not text; export it as CSV or JSON Lines",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zX": "compressed with xz; unpack it first",
    b"BZh9": "compressed with bzip2; unpack it first",
}
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"[-+]?(\.\d+|(0|[1-9]\d*)(\.\d*)?)([eE][-+]?\d+)?")
# YAML 1.1 and 1.2 read these differently, or JSON has no such value.
_AMBIGUOUS = re.compile(
    r"yes|no|on|off|[-+]?(0\d+|0[xob][\da-f_]+|\d+(_\d+)+(\.\d*)?|\d+(:[0-5]?\d)+|\.inf)|\.nan",
    re.IGNORECASE,
)
# Aliases can make a small file stand for a huge document.
_MAX_YAML_NODES = 1_000_000


def read_lines(
    path: str, encoding: str | None = None, advice: str = "save it as UTF-8"
) -> Iterator[str]:
    """Every kind of line end becomes a newline. Raises CommandError."""
    count = 0
    try:
        with open(path, "rb") as file:
            start = file.peek(4)[:4]
            for signature, kind in _NOT_TEXT.items():
                if start.startswith(signature):
                    raise CommandError(f"{path} is {kind}")
            for line in io.TextIOWrapper(file, encoding or json.detect_encoding(start)):
                # DOS programs end a file with Ctrl-Z.
                yield (line if count else line.lstrip("\ufeff")).removesuffix("\x1a")
                count += 1
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        count += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        raise CommandError(
            f"{path}, line {count + 1}: not {encoding or 'UTF-8 or UTF-16'}; {advice}"
        ) from None


def read_text(path: str) -> str:
    return "".join(read_lines(path))


def read_data(path: str) -> Any:
    """YAML if the name says so, or if the name says nothing and the text is not JSON's."""
    text, suffix = read_text(path), Path(path).suffix.lower()
    if not text.strip():
        raise CommandError(f"{path} is empty")
    looks_like_json = text.lstrip().startswith(("{", "["))
    if suffix == ".json" or (looks_like_json and suffix not in (".yaml", ".yml")):
        try:
            return read_json(text, "file")
        except (Refused, RecursionError) as error:
            raise CommandError(f"{path}: {error}") from None
    try:
        nodes = list(yaml.compose_all(text, yaml.SafeLoader))
        nodes = [node for node in nodes if node.value != ""]
        if len(nodes) != 1:
            raise CommandError(f"{path} holds {len(nodes)} YAML documents; keep one to a file")
        return _YamlReader(path).value(nodes[0])
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = "; it holds a no-break space, which YAML takes for text" if "\xa0" in text else ""
        raise CommandError(f"{path} is not valid YAML: {reason}{hint}") from None
    except RecursionError:
        raise CommandError(f"{path} nests too deeply, or an alias holds itself") from None


class _YamlReader:
    """Gives JSON's values only, and refuses a scalar that YAML readers disagree on."""

    def __init__(self, path: str) -> None:
        self._path, self._nodes = path, 0

    def value(self, node: yaml.Node) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_YAML_NODES:
            raise CommandError(f"{self._path} expands to over {_MAX_YAML_NODES} values")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        assert isinstance(node, yaml.ScalarNode)
        text = node.value
        is_tagged = node.end_mark.index - node.start_mark.index > len(text)
        if node.style or (is_tagged and node.tag.endswith(":str")):
            return text
        if text.lower() in _CONSTANTS:
            return _CONSTANTS[text.lower()]
        if _AMBIGUOUS.fullmatch(text):
            raise self._error(
                node, f"{text} is ambiguous in YAML; quote it, or spell it as in JSON"
            )
        if _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        return text

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a string")
            value = self.value(item)
            if key.tag.endswith(":merge"):
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise self._error(key, "<< takes a mapping, or a list of them")
                    merged |= {name: v for name, v in other.items() if name not in merged}
            elif own.setdefault(key.value, value) != value:
                raise self._error(key, f"the key {json.dumps(key.value)} appears twice")
        return merged | own

    def _error(self, node: yaml.Node, message: str) -> CommandError:
        return CommandError(f"{self._path}, line {node.start_mark.line + 1}: {message}")

"""Reading text, JSON and YAML files as people save them."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from maskd.cli.errors import CommandError
from maskd.grammar.spec import Refused, read_json

# How .xlsx, .ods and .xls files start.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"[-+]?(\.\d+|(0|[1-9]\d*)(\.\d*)?)([eE][-+]?\d+)?")
# YAML 1.1 and 1.2 read these differently, or JSON has no such value.
_AMBIGUOUS = re.compile(
    r"yes|no|on|off|[-+]?(0\d+|0[xob][\da-f_]+|\d+(_\d+)+(\.\d*)?|\d+(:[0-5]?\d)+|\.inf)|\.nan",
    re.IGNORECASE,
)
# Aliases can make a small file stand for a huge document.
_MAX_YAML_NODES = 1_000_000


def read_text(path: str, encoding: str | None = None, advice: str = "save it as UTF-8") -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_WORKBOOKS):
        raise CommandError(f"{path} is a workbook or an archive, not text; save it as CSV UTF-8")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise CommandError(
            f"{path}, line {line}: not {encoding or 'UTF-8 or UTF-16'}; {advice}"
        ) from None
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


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

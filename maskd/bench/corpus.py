"""Schemas with valid documents: built in, or from a folder in MaskBench's format."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import maskd_client as mc


class Case(NamedTuple):
    name: str
    schema: Any
    documents: list[Any]


def built_in() -> list[Case]:
    return read_folder(Path(__file__).parent / "schemas")


def read_folder(folder: Path) -> list[Case]:
    """Each file holds `schema`, and `tests` with `valid` and `data`. Raises ValueError."""
    cases = []
    for path in sorted(folder.glob("*.json")):
        try:
            content = json.loads(path.read_bytes())
            documents = [test["data"] for test in content.get("tests", ()) if test["valid"]]
            cases.append(Case(path.stem, content["schema"], documents))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not in MaskBench's format: {error!r}") from None
    if not any(case.documents for case in cases):
        raise ValueError(f"{folder} has no .json file with a valid document")
    return cases


def encode(tokenizer: Any, document: Any, **layout: Any) -> list[int]:
    """The tokenizer's own split of the document as `json.dumps` writes it, and a stop token."""
    text = json.dumps(document, ensure_ascii=False, **layout)
    text = text.encode(errors="backslashreplace").decode()
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


def accepts(client: mc.Client, grammar: mc.Grammar, tokens: list[int]) -> bool:
    with client.open(grammar) as seq:
        try:
            seq.accept(tokens)
        except mc.TokenRejected:
            return False
        return seq.finished and seq.error is None

"""A prompt with `{column}` in it. A cell is put in as it is, and never read as a template."""

import re
import unicodedata

from maskd.cli.errors import CommandError

# A name has no quote, so an example in JSON needs no escapes.
_NAME = r"""[^{}"\n]*[^{}"\s][^{}"\n]*"""
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def plain_name(name: str) -> str:
    """Spreadsheets and their users vary a column's case, spaces and accents' encoding."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = list(dict.fromkeys(m[2] for m in _FIELD.finditer(text) if m[2]))
        if not self.columns:
            raise CommandError(
                "the prompt names no column, so every row would get the same one; "
                "write a column in single braces, as in {text}"
            )

    def fill(self, cells: dict[str, str]) -> str:
        return _FIELD.sub(lambda found: found[1] or cells[found[2]], self._text)

"""Whether today's validators would give a result that an earlier run wrote.

The model's own text is not stored, since a validator may be there to hide part of it. A field that
the validators left as it was is simply validated again. One that they changed holds only while
their code is the same, so the result is marked with those fields, and with a digest of that code.
"""

import contextlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import maskd_client as mc
from maskd._api.outputs import Output
from maskd.cli.batch import exact
from maskd.cli.batch.code import TypeCode
from maskd.cli.batch.fingerprints import digest

# The mark of a value that cannot be validated again, such as a card number without its digits.
_ALL = "x"
# Equal to no value.
_REJECTED = object()


class Validators:
    """Make it before any validator runs, since one may change what its code refers to."""

    def __init__(self, output: Output, as_stored: Callable[[Any], Any]) -> None:
        """`as_stored` gives a value as it would be read back from the file."""
        self._output, self._as_stored = output, as_stored
        self._code = TypeCode(output.adapter) if output.adapter else None

    def mark(self, text: str, value: Any) -> str:
        """For the value that the model's text gave."""
        if (code := self._code) is None:
            return ""
        written, stored = exact.loads(text), self._as_stored(value)
        if self._same(stored, written) and self._same(value, written):
            return ""
        if not self._same(self._validated(stored), value):
            return self._marked(_ALL)
        if not (code.fields and isinstance(value, dict) and isinstance(written, dict)):
            return self._marked("0") if code.whole.can_change else ""
        changed = sum(
            1 << place
            for place, field in enumerate(code.fields)
            if (field.code.can_change or code.whole.can_change)
            and not self._same(written.get(field.key, field.default), value.get(field.key))
        )
        return self._marked(f"{changed:x}") if changed else ""

    def still_give(self, stored: Any, mark: str) -> bool:
        fields = mark.partition("_")[0]
        if mark and mark != self._marked(fields):
            return False
        if self._code is None or fields == _ALL:
            return True
        value = self._validated(stored)
        return value is not _REJECTED and self._same(self._as_stored(value), stored)

    def leave_alone(self, written: Any) -> bool:
        """For a value as the model wrote it. They may add to it."""
        if self._code is None:
            return True
        value = self._validated(written)
        if isinstance(value, dict) and isinstance(written, dict):
            value = {key: value.get(key) for key in written}
        return self._same(value, written)

    def _marked(self, fields: str) -> str:
        if (code := self._code) is None:
            return ""
        wanted = -1 if fields == _ALL else int(fields, 16)
        parts = [
            field.code.digest for place, field in enumerate(code.fields) if wanted >> place & 1
        ]
        return f"{fields}_{digest([code.whole.digest, parts])}"

    def _validated(self, value: Any) -> Any:
        with contextlib.suppress(mc.ValidationFailed):
            text = exact.dumps(value)
            return exact.loads(self._output.as_json(text, self._output.value(text)))
        return _REJECTED

    def _same(self, a: Any, b: Any) -> bool:
        if isinstance(a, dict) and isinstance(b, dict):
            return a.keys() == b.keys() and all(self._same(a[key], b[key]) for key in a)
        if isinstance(a, list) and isinstance(b, list):
            # A set's order differs from one run to the next.
            if self._code and self._code.has_sets:
                a, b = sorted(a, key=exact.dumps), sorted(b, key=exact.dumps)
            return len(a) == len(b) and all(map(self._same, a, b))
        if isinstance(a, exact.Number) and isinstance(b, exact.Number):
            return Decimal(a) == Decimal(b)
        return bool(a == b)

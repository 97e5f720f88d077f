"""From a schema to the rules of its arguments in one style."""

from typing import Any, NamedTuple

from maskd.grammar import cfg
from maskd.grammar.arguments.gemma import Gemma
from maskd.grammar.arguments.layout import How
from maskd.grammar.arguments.lookalikes import Coerced
from maskd.grammar.arguments.pythonic import Keywords
from maskd.grammar.arguments.styles import Style
from maskd.grammar.arguments.xml import Xml
from maskd.grammar.schema import lower as schemas
from maskd.grammar.spec import Problem, Refused, Spec

_LAYOUTS = {"json": Coerced, "gemma": Gemma, "python": Keywords, "xml": Xml}


class Lowered(NamedTuple):
    root: cfg.Rule
    unenforced: tuple[Problem, ...]
    # The style that was asked for, or JSON where that cannot write such a value at all.
    style: Style


def lower(schema: Any, spec: Spec, how: How) -> Lowered:
    """Raises Refused."""
    layout = _LAYOUTS[how.style.syntax](spec, how)
    try:
        return Lowered(*schemas.lower_with(schema, layout), how.style)
    except schemas.Unsatisfiable:
        # This raises if the schema is at fault, and not the style.
        schemas.lower(schema, spec, how.max_whitespace)
    if isinstance(layout, Xml | Keywords) and not layout.has_object:
        return lower(schema, spec, how._replace(style=how.style.as_json))
    example = f", such as {layout.unwritable[0]!r}" if layout.unwritable else ""
    raise Refused(
        f"it needs a key or a value that this format's parser would not read back{example}; "
        "change that, or make it optional"
    )

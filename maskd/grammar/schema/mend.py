"""Taking out of a schema what it was refused for. These functions change the schema in place."""

from typing import Any
from urllib.parse import quote, unquote

# The keywords whose values are schemas by name, and those whose values are lists of them.
MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}


def at(value: Any, pointer: str) -> Any:
    """None if the pointer leads nowhere."""
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return value


def remove(root: Any, pointer: str, keyword: str) -> bool:
    """False if the pointer names nothing that is in the schema."""
    schema = at(root, pointer.rpartition("/")[0] if keyword else pointer)
    if not isinstance(schema, dict) or not schema or (keyword and keyword not in schema):
        return False
    if not keyword:
        schema.clear()
    elif not _remove_members(keyword, schema[keyword]):
        del schema[keyword]
    return True


def loosen(root: Any, places: list[tuple[str, str]]) -> bool:
    """As `remove` for each pointer and keyword, but so that no value is lost by it."""
    removed = [p for p, keyword in places if not _find_nearby(root, p) and remove(root, p, keyword)]
    for pointer in removed:
        _remove_negation(root, pointer)
    return bool(removed) or all(keyword == "$ref" for _, keyword in places)


def _remove_members(keyword: str, value: Any) -> bool:
    """One member that is no schema must not take the others with it."""
    members: Any = ()
    if keyword in MAPS and isinstance(value, dict):
        members = value.items()
    elif keyword in _LISTS and isinstance(value, list):
        members = enumerate(value)
    bad = [key for key, member in members if not isinstance(member, dict)]
    for key in bad:
        value[key] = {}
    return bool(bad)


def _find_nearby(root: Any, pointer: str) -> bool:
    """A schema that was pasted into another still refers to its definitions from its own top."""
    holder, _, keyword = pointer.rpartition("/")
    schema, reference = at(root, holder), at(root, pointer)
    if keyword != "$ref" or not isinstance(reference, str) or not reference.startswith("#/"):
        return False
    target = unquote(reference[1:])
    while holder and at(root, target) is None:
        if isinstance(at(root, holder + target), dict):
            schema[keyword] = "#" + quote(holder + target, safe="/$")
            return True
        holder = holder.rpartition("/")[0]
    return False


def _remove_negation(root: Any, pointer: str) -> None:
    """A looser schema under a negation would take values away."""
    steps, is_name = pointer.split("/")[:-1], False
    for count, step in enumerate(steps[1:], 1):
        schema = at(root, "/".join(steps[:count]))
        if not is_name and step in ("not", "if", "oneOf") and isinstance(schema, dict):
            if (value := schema.pop(step, None)) and step == "oneOf":
                schema.setdefault("anyOf", value)
            return
        is_name = not is_name and step in MAPS

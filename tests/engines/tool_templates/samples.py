"""Tools that use many keywords, and calls to them."""

from cases import closed

_STOPS = closed(name={"type": "string", "minLength": 1}, minutes={"type": "integer", "minimum": 0})
SCHEMAS = {
    "book": closed(
        day={"type": "string", "format": "date"},
        room={"type": "string", "pattern": "^[A-C][0-9]{2}$"},
        note={"type": "string"},
        title={"type": "string", "minLength": 2, "maxLength": 12},
        seats={"type": "integer", "minimum": 1, "maximum": 50},
        price={"type": "number", "multipleOf": 0.25, "minimum": -5, "maximum": 99},
        paid={"type": "boolean"},
        kind={"type": "string", "enum": ["a<b", "größe", "two words"]},
    )
    | {"required": ["day", "seats"]},
    "book_trip": closed(
        stops={"type": "array", "items": _STOPS, "minItems": 1, "maxItems": 3},
        tags={
            "type": "array",
            "items": {"type": "string", "enum": ["x", "y"]},
            "uniqueItems": True,
        },
        owner={"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        limit={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]},
        cc={"anyOf": [{"type": "string"}, {"type": "array", "items": _STOPS, "minItems": 1}]},
    )
    | {"required": ["stops"]},
    "resize": closed(width={"type": "integer"}) | {"additionalProperties": {"type": "string"}},
    "ping": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
BOOKING = {
    "day": "2031-03-09",
    "room": "B12",
    "note": 'if a < b:\n  print("é\\n") # [1] {x}',
    "title": "x < 1 & y",
    "seats": 50,
    "price": -1.25,
    "paid": True,
    "kind": "größe",
}
TRIP = {
    "stops": [{"name": "Oslo", "minutes": 0}, {"name": "a, b: {c}", "minutes": 12}],
    "tags": ["y", "x"],
    "limit": "no limit",
    "cc": "[draft] all",
}
CALLS = [("book", BOOKING), ("book_trip", TRIP), ("ping", {})]

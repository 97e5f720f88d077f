import dataclasses
import datetime
import enum
import functools
import json
import sys
from typing import Annotated, Literal, NotRequired, TypedDict

import pydantic
import pytest
from support import passes

import maskd_client as mc


class Unit(enum.Enum):
    CELSIUS = "C"
    KELVIN = "K"


@dataclasses.dataclass
class Route:
    stop: str
    onward: "Route | None" = None


class Filter(TypedDict):
    field: str
    limit: "NotRequired[int]"


class Guest(pydantic.BaseModel):
    age: int = pydantic.Field(ge=18)
    unit: Unit = Unit.KELVIN


def weather(city: str, days: int = 1, *, unit: Unit | None = None):
    """The forecast."""


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def takes(client, spec, name, candidates):
    grammar = client.compile(spec)
    return [each for each in candidates if passes(client, grammar, call(name, each))]


def test_parameters_with_defaults_are_optional(bytewise):
    valid = [{"city": "Oslo"}, {"unit": "K", "city": "Oslo", "days": 2}]
    invalid = [{}, {"city": 1}, {"city": "Oslo", "unit": "F"}, {"city": "Oslo", "wind": 1}]
    assert takes(bytewise, mc.Tools([weather], "required"), "weather", valid + invalid) == valid


@pytest.mark.parametrize(
    ("hint", "valid", "invalid"),
    [
        (list[float], [1, 2.5], ["a"]),
        (set[int], [1, 2], [1, 1]),
        (tuple[int, str], [1, "a"], [1]),
        (tuple[bool, ...], [True, False], [0]),
        (dict[int, str], {"-3": "a"}, {"x": "a"}),
        (Literal["a", 2], 2, "2"),
        (Annotated[str, "a note"], "a", None),
        (Annotated[int, pydantic.Field(le=5)], 5, 6),
        (datetime.date, "2031-02-28", "2031-02-30"),
        (Route, {"stop": "a", "onward": {"stop": "b"}}, {"stop": "a", "onward": {}}),
        (Filter, {"field": "a"}, {"limit": 1}),
        (list[Guest], [{"age": 18, "unit": "C"}], [{"age": 17}]),
        (list["Filter"], [{"field": "a", "limit": 1}], [{}]),
        ("Unit", "C", "CELSIUS"),
    ],
)
def test_a_type_hint_is_enforced(bytewise, hint, valid, invalid):
    def tool(value: hint): ...

    candidates = [{"value": valid}, {"value": invalid}]
    assert takes(bytewise, mc.Tools(tool, "required"), "tool", candidates) == candidates[:1]


def test_other_signatures(bytewise):
    def loose(anything, size: int = pydantic.Field(gt=0), *rest, **flags: bool): ...

    candidates = [{"anything": [], "size": 1, "x": True}, {"anything": 1}]
    candidates += [{"anything": 1, "size": 0}, {"anything": 1, "size": 1, "x": 1}]
    assert takes(bytewise, mc.Tools([loose], "required"), "loose", candidates) == candidates[:1]
    bound = mc.Tools([functools.partial(weather, city="Oslo"), Guest], "required")
    assert takes(bytewise, bound, "weather", [{}, {"city": "Rome"}]) == [{}]
    assert takes(bytewise, bound, "Guest", [{"age": 20}, {"age": 2}]) == [{"age": 20}]


def test_a_function_stands_beside_definitions_and_may_be_the_choice(bytewise):
    tools = [{"name": "ping"}, weather]
    assert takes(bytewise, mc.Tools(tools, "required"), "ping", [{}]) == [{}]
    assert takes(bytewise, mc.Tools(tools, weather), "ping", [{}]) == []
    assert takes(bytewise, mc.Tools(tools, weather), "weather", [{"city": ""}]) == [{"city": ""}]


def test_without_pydantic_only_a_function_is_refused(bytewise, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert bytewise.compile(mc.Tools([{"name": "ping"}])).exact
    with pytest.raises(mc.GrammarError, match=r"tool 'weather': .* needs pydantic"):
        bytewise.compile(mc.Tools([weather]))


def test_what_no_call_can_fill_is_refused(bytewise):
    def by_place(a, /): ...
    def opaque(client: mc.Client): ...
    def unknown(a: "Missing"): ...  # noqa: F821

    for tool, reason in [
        (by_place, "positional"),
        (opaque, "no JSON Schema.*Client"),
        (unknown, "Missing"),
    ]:
        with pytest.raises(mc.GrammarError, match=reason) as refusal:
            bytewise.compile(mc.Tools([tool]))
        assert refusal.value.tool == tool.__name__
    with pytest.raises(mc.GrammarError, match="needs a name"):
        bytewise.compile(mc.Tools([lambda: None]))

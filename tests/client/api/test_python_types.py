"""A Python type allows what pydantic takes, which is not always what its schema says."""

import dataclasses
import datetime
import enum
import json
import re
import sys
import typing
import uuid
from decimal import Decimal
from typing import Annotated, Generic, NotRequired, TypedDict, TypeVar

import pydantic
import pytest
from pydantic import Field
from support import passes

import maskd_client as mc
from maskd._api.outputs import read_output
from maskd._walks import Walker

WORDS = Annotated[str, Field(pattern=r"^[\w ]+$")]
DAY = datetime.date(2031, 5, 4)
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
Stripped = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=2)]

# Each type, with values on both sides of what it takes.
CASES = {
    "datetime": (
        datetime.datetime,
        ["2031-05-04T14:30:00", "2031-05-04 14:30+0200", "2031-05-04", "2031-02-30T09:30"],
    ),
    "naive": (pydantic.NaiveDatetime, ["2031-05-04T14:30", "2031-05-04T09:30:00Z"]),
    "aware": (pydantic.AwareDatetime, ["2031-05-04T09:30:00", "2031-05-04T09:30Z", "2031-05-04"]),
    "time": (datetime.time, ["14:30", "09:30:00.5Z", "24:30"]),
    "timedelta": (
        datetime.timedelta,
        ["PT1H30S", "PT0.5S", "-P1W2DT1.5H", "1 day, 01:30:00", "P", "PT1.5H2M"],
    ),
    "dates": (
        Annotated[datetime.date, Field(gt=DAY, le=DAY.replace(year=2040))],
        ["2031-05-04", "2031-05-05", "2039-12-31", "2040-05-04", "2040-05-05", "1999-12-31"],
    ),
    "email": (pydantic.EmailStr, ["zoë@bücher.de", "a.b.c.d.e@x.org", "root@host", '"a b"@x.org']),
    "http": (
        pydantic.HttpUrl,
        ["https://de.example/Köln?f[a]=1|2", "HTTP://1.2.3.4", "ftp://x.org", "http://x:70000"],
    ),
    "url": (pydantic.AnyUrl, ["s3://b/ü?f[a]=1", "http://[::1]/", "mailto:a@b", "/a", "http://"]),
    "socket": (pydantic.AnyWebsocketUrl, ["wss://x.org/a", "https://x.org/a", "ws://1.2.3.999"]),
    "uuid": (uuid.UUID, [uuid.UUID(int=7).hex, str(uuid.UUID(int=7)), "7"]),
    "words": (WORDS, ["José Müller", "a-b"]),
    "flags": (Annotated[str, Field(pattern=re.compile(r"^a\w$", re.I))], ["Aé", "ab", "b"]),
    "stripped": (Stripped, [" ab ", " a ", "  "]),
    "decimal": (Decimal, [19.9, "19.90", "-1e3", 7, "abc", "", "1,5"]),
    "money": (
        Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
        [123.45, "-123.450", 1.234, "1.234", 1234, "1234"],
    ),
    "digits": (Annotated[Decimal, Field(max_digits=3)], [123, "1.23", 0.125, 12.34, "1234"]),
    "bounded": (Annotated[Decimal, Field(ge=1, le=2)], [1.5, 2.5, "2.5"]),
    "complex": (complex, ["1+2j", 1.5, "j+1"]),
    "int keys": (dict[pydantic.PositiveInt, bool], [{"12": True}, {"0": True}, {"a": True}]),
    "enum keys": (dict[Level, bool], [{"2": True}, {"3": True}]),
    "word keys": (dict[WORDS, bool], [{"é": True}, {"-": True}]),
    "pairs": (set[tuple[bool, bool]], [[[True, False]], [[True]]]),
    "set": (set, [[1, "a"], [[1]]]),
}


def is_valid(adapter, text):
    try:
        adapter.validate_json(text)
    except pydantic.ValidationError:
        return False
    return True


@pytest.mark.parametrize("name", CASES)
def test_the_masks_agree_with_pydantic_wherever_a_type_is_used(bytewise, name):
    kind, values = CASES[name]
    model = pydantic.create_model("Model", v=(kind | None, ...))

    def tool(v: kind | None): ...

    documents = [json.dumps({"v": value}, ensure_ascii=False) for value in values]
    valid = [is_valid(pydantic.TypeAdapter(model), text) for text in documents]
    assert set(valid) == {True, False}
    for spec in (mc.JsonSchema(model), read_output(mc.JsonSchema(model)).spec):
        assert [passes(bytewise, bytewise.compile(spec), text) for text in documents] == valid
    grammar = bytewise.compile(mc.Tools([tool], "required"))
    calls = [f'<tool_call>\n{{"name": "tool", "arguments": {d}}}\n</tool_call>' for d in documents]
    assert [passes(bytewise, grammar, text) for text in calls] == valid


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_pydantic_takes_what_the_masks_allow(bytewise, name):
    output = read_output(mc.JsonSchema(CASES[name][0]))
    walks = [Walker(bytewise).walk(bytewise.compile(output.spec), n, limit=300) for n in range(12)]
    texts = [walk.text.decode() for walk in walks if walk.valid]
    assert texts
    for text in texts:
        output.value(text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["url", "timedelta", "money"])
def test_xgrammar_reads_them_alike(bytewise, name):
    adapter, texts = pydantic.TypeAdapter(CASES[name][0]), list(map(json.dumps, CASES[name][1]))
    texts = [text for text in texts if "\\" not in text]
    grammar = bytewise.compile(mc.JsonSchema(adapter), "xgrammar")
    assert [passes(bytewise, grammar, t) for t in texts] == [is_valid(adapter, t) for t in texts]


def test_a_models_own_schema_is_kept(bytewise):
    class Own(pydantic.BaseModel):
        @classmethod
        def model_json_schema(cls):
            return {"const": 1}

    class Day(pydantic.BaseModel):
        v: datetime.datetime = Field(json_schema_extra={"format": "date"})

    assert passes(bytewise, bytewise.compile(mc.JsonSchema(Own)), "1")
    grammar = bytewise.compile(mc.JsonSchema(Day))
    assert passes(bytewise, grammar, '{"v": "2031-05-04"}')
    assert not passes(bytewise, grammar, '{"v": "2031-05-04T09:30"}')


T = TypeVar("T")


class Box(TypedDict, Generic[T]):
    item: T
    note: "NotRequired[str]"


@dataclasses.dataclass(slots=True)
class Shelf:
    boxes: list[Box[int]]
    below: "Shelf | None" = None


def test_typings_typed_dict_is_read_without_a_change_to_it_or_to_pydantic(bytewise):
    before = dict(vars(Box)), dict(vars(Shelf))
    text = '{"boxes": [], "below": {"boxes": [{"item": 1}]}}'
    grammar, output = bytewise.compile(mc.JsonSchema(Shelf)), read_output(mc.JsonSchema(Shelf))
    assert [passes(bytewise, grammar, t) for t in (text, text.replace("1", '"a"'))] == [True, False]
    assert output.value(text) == Shelf([], Shelf([{"item": 1}]))
    assert json.loads(output.as_json(text, output.value(text)))["below"]["below"] is None
    assert (dict(vars(Box)), dict(vars(Shelf))) == before
    if sys.version_info < (3, 12):
        with pytest.raises(pydantic.PydanticUserError):
            pydantic.TypeAdapter(Box)


STRICT = Annotated[Decimal, Field(strict=True)]


class Card(pydantic.BaseModel):
    kind: typing.Literal["card"]
    amount: Decimal


class Gift(pydantic.BaseModel):
    kind: typing.Literal["gift"]
    amount: float


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Decimal, "12345678901234567.89", "Decimal('12345678901234567.89')"),
        (Annotated[Decimal, Field(strict=True, ge=0)], "19.90", "Decimal('19.90')"),
        (list[Decimal | None], '[1.10, null, "2.50"]', "[Decimal('1.10'), None, Decimal('2.50')]"),
        (tuple[str, float, Decimal], '["1.0", 1.0, 1.00]', "('1.0', 1.0, Decimal('1.00'))"),
        (dict[str, Decimal | str], '{"é\\"": 1.50}', "{'é\"': Decimal('1.50')}"),
        (
            Gift | Card,
            '{"amount": 1.50, "kind": "card"}',
            "Card(kind='card', amount=Decimal('1.50'))",
        ),
        (Card | Gift, '{"amount": 1.50, "kind": "gift"}', "Gift(kind='gift', amount=1.5)"),
        (str | Decimal, "12345678901234567.89", "Decimal('12345678901234567.89')"),
        (
            list[str | Decimal],
            '["1.10", -1.10, 2e3]',
            "['1.10', Decimal('-1.10'), Decimal('2E+3')]",
        ),
        (datetime.date | Decimal, "0.10000000000000000001", "Decimal('0.10000000000000000001')"),
        (typing.Literal["n/a"] | STRICT, "1.10", "Decimal('1.10')"),
        (str | STRICT, "1.25", "Decimal('1.25')"),
        (list | str | Decimal, "1.25", "Decimal('1.25')"),
    ],
)
def test_a_decimal_keeps_every_digit(kind, text, value):
    assert repr(read_output(mc.JsonSchema(kind)).value(text)) == value


@pytest.mark.parametrize("kind", [str | STRICT, list | str | Decimal])
def test_a_decimal_that_pydantic_would_round_is_an_error(kind):
    with pytest.raises(mc.ValidationFailed, match="put Decimal first"):
        read_output(mc.JsonSchema(kind)).value("12345678901234567.89")

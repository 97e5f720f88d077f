"""A Python type allows what pydantic takes, which is not always what its `format` says."""

import datetime
import json
from typing import Annotated

import pydantic
import pytest
from support import passes

import maskd_client as mc
from maskd._api.outputs import read_output

WORD = Annotated[str, pydantic.Field(pattern=r"^\w+$")]


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (datetime.datetime, ["2031-05-04T09:30:00", "2031-05-04 09:30+02:00", "2031-02-30T09:30"]),
        (pydantic.NaiveDatetime, ["2031-05-04T09:30:00", "2031-05-04T09:30:00Z"]),
        (pydantic.AwareDatetime, ["2031-05-04T09:30:00", "2031-05-04T09:30:00Z"]),
        (datetime.time, ["09:30", "09:30:00.5Z", "24:30"]),
        (datetime.timedelta, ["-P1DT0.25S", "P"]),
        (pydantic.EmailStr, ["zoë@bücher.de", "a.b.c.d.e@x.org", "root@host", '"a b"@x.org']),
        (pydantic.HttpUrl, ["https://de.example/wiki/Köln", "ftp://x.org", "http://x:70000"]),
        (pydantic.AnyUrl, ["s3://b/ü", "http://[::1]/", "/a"]),
        (WORD, ["Köln", "a b"]),
    ],
)
def test_the_masks_agree_with_pydantic(bytewise, kind, texts):
    model = pydantic.create_model("Model", v=(kind | None, ...))

    def tool(v: kind): ...

    def is_valid(text):
        try:
            return bool(model.model_validate_json(text))
        except pydantic.ValidationError:
            return False

    documents = [json.dumps({"v": text}, ensure_ascii=False) for text in texts]
    valid = list(map(is_valid, documents))
    assert set(valid) == {True, False}
    for spec in (mc.JsonSchema(model), read_output(mc.JsonSchema(model)).spec):
        assert [passes(bytewise, bytewise.compile(spec), text) for text in documents] == valid
    grammar = bytewise.compile(mc.Tools([tool], "required"))
    calls = [f'<tool_call>\n{{"name": "tool", "arguments": {d}}}\n</tool_call>' for d in documents]
    assert [passes(bytewise, grammar, text) for text in calls] == valid


def test_a_models_own_schema_is_kept(bytewise):
    class Own(pydantic.BaseModel):
        @classmethod
        def model_json_schema(cls):
            return {"const": 1}

    class Day(pydantic.BaseModel):
        v: datetime.datetime = pydantic.Field(json_schema_extra={"format": "date"})

    assert passes(bytewise, bytewise.compile(mc.JsonSchema(Own)), "1")
    assert passes(bytewise, bytewise.compile(mc.JsonSchema(Day)), '{"v": "2031-05-04"}')

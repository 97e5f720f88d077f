import pytest

from benchmarks import judge


def test_formats_are_asserted_in_every_draft():
    for draft in ({}, {"$schema": "http://json-schema.org/draft-04/schema#"}):
        schema = draft | {"format": "date"}
        assert judge.violation(schema, "2031-02-28") is None
        assert "is not a 'date'" in judge.violation(schema, "2031-02-30")


def test_an_older_drafts_forms_need_no_name():
    assert judge.violation({"minimum": 5, "exclusiveMinimum": True}, 5)


@pytest.mark.parametrize("schema", [{"pattern": r"\p{L}"}, {"$ref": "#/missing"}])
def test_what_the_library_cannot_read_is_not_passed(schema):
    with pytest.raises(judge.CannotJudge):
        judge.violation(schema, "a")

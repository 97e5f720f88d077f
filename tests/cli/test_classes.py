"""`module:Class` on the command line."""

TYPES = """
import pydantic, typing
def even(number):
    assert number % 2 == 0, "it is odd"
    return number
Even = typing.Annotated[int, pydantic.AfterValidator(even)]
"""


def test_check_runs_a_types_validators_on_the_text(check, tmp_path):
    (tmp_path / "parity.py").write_text(TYPES)
    assert check({}, "parity.py:Even", "--text=2")[0] == 0
    status, out = check({}, "parity.py:Even", "--text=3")
    assert (status, "it is odd" in out) == (1, True)

"""Only a call whose keys could repeat is followed outside the library."""

import json

import pytest
from in_process import IDS, Loaded, allowed

from maskd.automaton import follower


def tools(more):
    closed = {"properties": {"a": {"type": "integer"}}}
    schemas = {"open": {"additionalProperties": {"type": "integer"}}, "closed": closed}
    schemas |= {f"more{n}": {"properties": {f"key{n}": {"type": "string"}}} for n in range(more)}
    listed = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    return Loaded(json.dumps([json.dumps(listed), "", True, "hermes", ""]), kind="tools")


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("more", [0, 150])
def test_a_closed_tool_is_not_followed_and_an_open_one_is(more, monkeypatch):
    grammar, followed, after = tools(more), [], follower.after
    monkeypatch.setattr(follower, "after", lambda *given: followed.append(1) or after(*given))
    first = call("closed", '{"a": 1}')
    assert grammar.takes(first)
    assert not followed
    assert grammar.takes(first + call("open", '{"a": 1, "b": 2}'))
    assert not grammar.takes(first + call("open", '{"a": 1, "a": 2}'))


def test_a_rollback_out_of_a_call_and_a_fork_inside_one_keep_keys_distinct():
    grammar = tools(0)
    text = call("open", '{"a": 1, "a": 2}')
    tokens = [IDS[byte] for byte in text[: text.rindex('":')].encode()]
    matcher = grammar.grammar._answers._grammar.matcher()
    for _ in range(2):
        assert matcher.accept_all(tokens) == len(tokens)
        assert not matcher.fork().accept(IDS[ord('"')])
        matcher.rollback(len(tokens))
    cursor = grammar.open()
    assert all(map(cursor.push, tokens))
    assert IDS[ord('"')] not in allowed(cursor)

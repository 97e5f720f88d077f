"""A short run; `make soak` has the long one."""

import fuzzing

import maskd_client as mc


def test_damaged_grammars_give_only_typed_errors(bytewise):
    outcomes = fuzzing.grammars(bytewise, range(150))
    assert min(outcomes["refused"], outcomes["compiled"]) > 20


def test_damaged_messages_give_only_typed_errors(daemon, bytewise):
    outcomes = fuzzing.messages(daemon.target, bytewise.compile(mc.Regex("[ab]+")), range(200))
    assert min(outcomes["refused"], outcomes["answered"]) > 20

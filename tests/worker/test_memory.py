"""Which sequence fails when a worker passes its limit."""

import pytest

from maskd.worker import memory
from maskd.worker.messages import Fault

MB = 1 << 20


@pytest.mark.parametrize(
    ("growth", "fault"), [([2, 60, 3], Fault.GRAMMAR), ([20, 25, 20], Fault.OVERLOADED)]
)
def test_the_largest_sequence_fails_and_is_blamed_only_for_most_of_it(monkeypatch, growth, fault):
    size = [0]
    monkeypatch.setattr(memory, "resident_bytes", lambda: size[0])
    meter = memory.Memory(100 * MB, lambda: None)
    size[0] = 51 * MB
    assert (meter.check(), meter.is_metering) == (None, True)
    for key, grown in enumerate(growth):
        size[0] += grown * MB
        meter.charge(key)
    key, failure = meter.check()
    assert (key, failure.fault) == (1, fault)
    meter.forget(key)
    assert meter.check() is None

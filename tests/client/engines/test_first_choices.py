"""Counting the steps at which a mask overrules the model, and naming whose they are."""

import math
import types

import pytest
import torch

from maskd_client import _metrics
from maskd_client.engines._serving import senders
from maskd_client.engines._serving.first_choices import Position, Watcher
from maskd_client.engines._serving.options import Options


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.setattr(_metrics, "counts", type(_metrics.counts)())
    monkeypatch.setitem(_metrics._names, "schema", _metrics.Labels(9))
    return lambda name, mask: _metrics.counts[_metrics.key(name, schema="s", mask=mask)]


def masking(watcher, allowed, positions, inputs=None):
    """The model likes the lowest token best."""
    logits = -torch.arange(4.0).repeat(len(allowed), 1)
    with watcher.watch(logits, positions, inputs):
        for row, tokens in zip(logits, allowed, strict=True):
            row[[token for token in range(4) if token not in tokens]] = -math.inf


def test_only_masked_positions_that_the_model_would_reach_are_counted(counts):
    allowed = [[0, 1], [2, 3], [1], [0, 1, 2, 3], [3], [3]]
    chain = [Position("s", row, row - 1) for row in range(6)]
    # The draft's fourth token is wrong.
    masking(Watcher(), allowed, chain, torch.tensor([9, 0, 2, 1, 3, 3]))
    assert [counts("sampled_steps", mask) for mask in ("open", "forced")] == [2, 1]
    assert [counts("overruled_steps", mask) for mask in ("open", "forced")] == [1, 1]
    tree = [Position("s", 0), Position("s", 1, 0, token=1), Position("s", 2, 0, token=0)]
    masking(Watcher(), allowed[:3], tree)
    assert [counts("sampled_steps", mask) for mask in ("open", "forced")] == [3, 2]


def test_a_sample_is_read_only_once_it_has_arrived(counts, monkeypatch):
    event = types.SimpleNamespace(record=lambda: None, query=lambda: False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch, "Event", lambda device: event)
    masking(watcher := Watcher(), [[1, 2]], [Position("s", 0)])
    assert (watcher.is_due(), counts("overruled_steps", "open")) == (False, 0)
    event.query = lambda: True
    watcher.is_due()
    assert counts("overruled_steps", "open") == 1


def test_a_device_that_cannot_do_it_ends_only_the_counting(caplog):
    masking(watcher := Watcher(), [[1]], [Position("s", 7)])
    assert "stops counting" in caplog.text
    assert not watcher.is_due()


FORM = {"type": "json_schema", "json_schema": {"name": "invoice"}}
TOOLS = [{"function": {"name": "a"}}, {"name": "b"}, {"type": "web_search"}, {"name": "c"}]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"response_format": FORM}, "invoice"),
        ({"text": {"format": {"name": "invoice"}}}, "invoice"),
        ({"structured_outputs": {"json": {"title": "Invoice"}}}, "Invoice"),
        ({"tools": TOOLS, "response_format": FORM}, "a, b and 1 more"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "c"}}, "c"),
        ({"tools": TOOLS, "tool_choice": "none", "response_format": FORM}, "invoice"),
        ({"tools": 7, "text": "x", "structured_outputs": {"json": {"title": []}}}, ""),
    ],
)
def test_a_requests_name(body, name):
    assert senders.name_in(body) == name


def test_a_request_cannot_charge_its_errors_to_another_tenant():
    sender = senders.of(Options(), {"maskd_tenant": "acme"}, None, "a+")
    assert sender == ("", senders.unnamed("a+"))
    assert Options().for_request(senders.with_name({}, {"response_format": FORM})) == Options()

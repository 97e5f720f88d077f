"""The draft kernel against the client's own walk: interpreted, and on a GPU in `make test-gpu`."""

import json

import numpy as np
import pytest
import torch
from daemons import learn
from support import encode

import maskd_client as mc
from maskd_client._drafts import layout
from maskd_client._drafts.table import DraftTable

POSITIONS = 6
SCHEMA = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string"},
        "created_at": {"type": "string"},
        "created_by": {"type": "string"},
        "sizes": {"type": "array", "items": {"type": "integer"}},
        "state": {"enum": ["open", "shut"]},
    },
    "required": ["full_name"],
}
USUAL = {"full_name": "Jo é", "created_by": "me", "created_at": "x", "sizes": [7], "state": "shut"}


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param) or torch.device("cpu")


@pytest.fixture(scope="module")
def taught(daemon, vocabulary, tokenizer):
    """A client that has seen a few documents, and a sequence at the end of another."""
    with mc.connect(daemon.target, vocabulary) as client:
        grammar = client.compile(mc.JsonSchema(SCHEMA))
        for _ in range(4):
            seq = client.open(grammar)
            for token in encode(tokenizer, json.dumps(USUAL, ensure_ascii=False)):
                client.step([seq]).wait()
                seq.accept([token])
            learn(client)
            seq._log.train_drafter()
        assert seq._log.is_cached()
        yield seq


class Rig:
    def __init__(self, seq, device, **options):
        from maskd_client._drafts.device import DeviceDrafts

        self.log, self.device = seq._log, device
        self.table = DraftTable(self.log.session.drafter, self.log.session.width, **options)
        self.drafts = DeviceDrafts(device, 64, POSITIONS)
        self.update()

    def update(self):
        for _ in range(100):
            if writes := self.table.update([self.log.visited.graph]):
                self.drafts.write(writes)

    def place(self, offset):
        place, visited = np.zeros(layout.place_words(POSITIONS), np.int32), self.log.visited
        place[layout.STATE] = self.table.address(visited.graph, visited.states[offset].id)
        place[layout.KEY] = visited.latest_key(self.log.tokens, offset)
        return place

    def run(self, rows, look_up=None, offers=None):
        """Each row is a place, the request's tokens, and how many of those are new."""
        from maskd_client._drafts.device import Batch

        def tensor(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=self.device)

        # Slots are in another order than rows.
        places, texts, counts = zip(*rows, strict=True)
        history = tensor([text + [0] * (64 - len(text)) for text in texts[::-1]])
        slots, lengths = list(range(len(rows)))[::-1], [len(text) for text in texts[::-1]]
        batch = Batch(tensor(slots), tensor(counts), history, tensor(lengths))

        def looked_up(ends, wanted):
            seen = [history[slot, : ends[slot]].tolist() for slot in slots]
            found = [look_up(s) if w and look_up else [] for s, w in zip(seen, wanted, strict=True)]
            return tensor([(each + [-1] * POSITIONS)[:POSITIONS] for each in found], torch.int64)

        if offers is None:
            drafts = self.drafts.beside_look_up(np.stack(places), batch, looked_up)
        else:
            drafts = self.drafts.beside_model(np.stack(places), batch, tensor(offers, torch.int64))
        return [[token for token in draft if token >= 0] for draft in drafts.tolist()]

    def at(self, tokenizer, text):
        """The row of a request that has just written this start of the usual document."""
        tokens = encode(tokenizer, text)
        assert tokens == self.log.tokens[: len(tokens)]
        return self.place(len(tokens) - 1), tokens, 1


def test_every_draft_goes_as_the_clients_own(taught, device):
    rig, tokens = Rig(taught, device), taught.tokens
    ends = range(3, len(tokens), 2)
    drafts = rig.run([(rig.place(end - 1 - end % 3), tokens[:end], 1 + end % 3) for end in ends])
    lengths = []
    for end, draft in zip(ends, drafts, strict=True):
        with taught.fork() as seq:
            seq.rollback(len(tokens) - end)
            want = seq._log.likely(POSITIONS, least_chance=1e-9)
        assert draft[: len(want)] == want
        lengths.append(len(want))
    assert sum(lengths) > 2 * len(ends)


def test_a_look_up_goes_on_after_the_grammars_tokens_and_they_after_it(taught, device, tokenizer):
    rig, name = Rig(taught, device), encode(tokenizer, 'Jo",')

    def look_up(seen):
        return name if tokenizer.decode(seen).endswith('name": "') else [name[0]] * POSITIONS

    [draft] = rig.run([rig.at(tokenizer, '{"full_name')], look_up)
    assert tokenizer.decode(draft) == '": "Jo", "created'


def test_a_models_tokens_stay_but_where_the_grammar_knows_better(taught, device, tokenizer):
    rig, [cat] = Rig(taught, device), encode(tokenizer, "cat")
    [draft] = rig.run([rig.at(tokenizer, '{"full_name')], offers=[[cat] * 4])
    assert tokenizer.decode(draft) == '": "catcat'


def test_no_value_of_the_unnamed_tenant_is_drafted(taught, device, tokenizer):
    rig, text = Rig(taught, device), json.dumps(USUAL, ensure_ascii=False)
    rows = [rig.at(tokenizer, text[: text.index(value)]) for value in ("shut", "7", "Jo")]
    listed, number, string = rig.run(rows)
    assert (listed, number) == ([], [])
    assert tokenizer.decode(string).startswith('", "')


def test_a_hint_stands_in_for_a_state_while_the_request_follows_it(taught, device):
    rig, place = Rig(taught, device), np.zeros(layout.place_words(POSITIONS), np.int32)
    place[layout.HINT : layout.HINT + 4] = [layout.bid(t, layout.FORCED) for t in (0, 11, 12, 13)]
    deaf = place.copy()
    deaf[layout.DEAF] = 1
    rows = [(place, [5, 0, 11], 2), (place, [5, 0, 12], 2), (deaf, [5, 0, 11], 2)]
    assert rig.run(rows, lambda _: [9]) == [[12, 13, 9], [9, 9], [12, 13]]


def test_a_full_table_begins_again(taught, device, tokenizer):
    rig = Rig(taught, device)
    want = rig.run([rig.at(tokenizer, '{"full')])
    rig.table._max_words = len(rig.table._words) + 10
    rig.table._append([7] * 11)
    rig.table.update([])
    assert rig.place(0)[layout.STATE] == 0
    rig.update()
    assert rig.run([rig.at(tokenizer, '{"full')]) == want != [[]]


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100])
def test_the_kernel_compiles(architecture):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from maskd_client._drafts.kernel import improve

    narrow = "table places slots history lengths sampled_counts ends wants_more"
    types = dict.fromkeys(narrow.split(), "*i32") | {"offers": "*i64", "drafts": "*i64"}
    source = triton.compiler.ASTSource(improve, {n: types.get(n, "i32") for n in improve.arg_names})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": 1})
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]

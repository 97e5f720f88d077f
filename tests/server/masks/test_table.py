import random

from maskd.server.masks.table import MaskTable


def test_the_least_recently_used_free_row_goes_first():
    table = MaskTable(2)
    for step, mask in enumerate([b"a", b"b", b"a"]):
        table.assign(step, [mask])
        table.release(step)
    assert table.assign(3, [b"c", -5, b"a"]) == ([1, -5, 0], [(1, b"c")], [])


def test_an_unreleased_step_always_reads_its_own_masks():
    rng, table, rows, live = random.Random(0), MaskTable(5), {}, {}
    overflowed = 0
    for step in range(2000):
        masks = [bytes([rng.randrange(12)]) for _ in range(rng.randint(0, 4))]
        live[step] = masks, table.assign(step, masks)
        rows.update(live[step][1].writes)
        overflowed += len(live[step][1].overflow)
        for wanted, (positions, _, overflow) in live.values():
            assert [rows[p] if p < 5 else overflow[p - 5] for p in positions] == wanted
        if len(live) > 2:
            done = rng.choice(list(live))
            table.release(done)
            del live[done]
    assert overflowed

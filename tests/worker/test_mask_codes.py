import numpy as np

from maskd.worker import mask_codes
from maskd.worker.messages import NO_TOKENS


class Fixed:
    bans = ()

    def __init__(self, word):
        self.word = word

    def mask_code(self):
        return None

    def raw_mask(self):
        return self.word.to_bytes(4, "little"), False

    def finish(self, raw, can_end):
        return np.frombuffer(raw, np.int32)


def codes(box, *words):
    return box.number([box.mask(Fixed(word)) for word in words])


def test_a_mask_crosses_once_until_the_numbering_restarts():
    box = mask_codes.Outbox(max_bytes=16)
    assert codes(box, 5, 5, 0) == [0, 0, NO_TOKENS]
    assert box.take() == (True, [b"\x05\0\0\0"])
    assert codes(box, 6, 5, 7) == [1, 0, 2]
    # Another job has found this one, and answers after the restart.
    held = box.mask(Fixed(7))
    assert box.take() == (False, [b"\x06\0\0\0", b"\x07\0\0\0"])
    assert box.number([held]) == [0]
    assert box.take() == (True, [b"\x07\0\0\0"])


def test_masks_with_the_same_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(mask_codes.xxhash, "xxh3_64_intdigest", lambda _: 1)
    box = mask_codes.Outbox(1 << 20)
    assert codes(box, 5, 6) == [0, 1]

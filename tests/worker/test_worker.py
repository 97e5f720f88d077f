"""A worker's steps, in this process."""

import subprocess
import sys
from unittest import mock

from in_process import STOP, VOCAB, Loaded, tokens_in

from maskd.worker.messages import AsWorker, Edits, Fault, Job, Open, Progress
from maskd.worker.sequence.cursor import Cursor
from maskd.worker.worker import Worker


def stepper():
    worker = Worker(VOCAB, None, Progress(), AsWorker(0, False, *[1 << 30] * 3))
    worker._grammars[0] = Loaded("[ab]{6}").grammar

    def step(keep, text, draft=""):
        opens = {} if worker._cursors else {1: Open(frozenset([STOP]))}
        drafts = [(tokens_in(draft)[:-1], list(range(-1, len(draft) - 1)))]
        job = Job(1, 0, opens, Edits([1], [keep], [tokens_in(text)[:-1]], [], drafts), False, 0)
        return list(worker.run(job))[-1]

    return worker, step


def test_the_accepted_part_of_a_draft_is_not_pushed_again():
    worker, step = stepper()
    assert step(0, "a", "abb").drafts[0][1] == 3
    with mock.patch.object(Cursor, "push", autospec=True, side_effect=Cursor.push) as push:
        assert not step(1, "aba").failures
    assert push.call_count == 1
    assert worker._cursors[1].tokens == tokens_in("aaba")[:-1]


def test_a_draft_is_no_part_of_the_log():
    _, step = stepper()
    step(0, "a", "abb")
    assert step(2, "").failures[0].fault is Fault.INVALID_EDIT


def test_children_import_no_grpc():
    code = "import sys, maskd.worker.preload; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

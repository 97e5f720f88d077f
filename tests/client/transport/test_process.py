"""The client in a real process, which may fork or be interrupted."""

import subprocess
import sys

import pytest

SETUP = """
import os, random, signal, sys
import maskd_client as mc

vocabulary = mc.Vocabulary([b"a", b"b", b"$"], [2], [2])
client = mc.connect(sys.argv[1], vocabulary, transport=sys.argv[2], state_cache_bytes=0)
first, second = (client.open(client.compile(mc.Regex(text))) for text in ("a+", "b+"))
"""
FORK = """
step = client.step([first])
if not (child := os.fork()):
    try:
        client.step([second])
    except mc.UsageError as error:
        print("fork" in str(error), flush=True)
    step.wait()
    print(type(first.error).__name__, flush=True)
    client.close()
    os._exit(0)
os.waitpid(child, 0)
print(step.bitmask().tolist(), client.step([second]).bitmask().tolist())
"""
INTERRUPT = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
delays, interrupts = random.Random(0), 0
while interrupts < 25:
    step = client.step([first, second])
    try:
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
        step.wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
    assert client.step([first, second]).bitmask().tolist() == [[1], [2]], first.error
print("done")
"""


def run(program, daemon, transport):
    command = [sys.executable, "-c", SETUP + program, daemon.target, transport]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120).stdout


@pytest.mark.parametrize("transport", ["shared_memory", "inline"])
def test_a_forked_child_gets_an_error_and_its_parent_is_unharmed(daemon, transport):
    assert run(FORK, daemon, transport) == "True\nUsageError\n[[1]] [[2]]\n"


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shared_memory", "inline"])
def test_the_next_step_works_after_an_interrupt_at_any_moment_of_a_wait(daemon, transport):
    assert run(INTERRUPT, daemon, transport) == "done\n"

"""The forker: it loads one tokenizer, and forks that tokenizer's other processes from itself.

The server imports this module to refer to `run_forker`, but must load no grammar library. So the
libraries are imported inside that function.
"""

import gc
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Sequence

from maskd.tokens.vocab import Vocab
from maskd.worker import confine
from maskd.worker.messages import Pipe, Progress

_MAX_ORDER_BYTES = 4096
_MAX_SOCKETS = 2


def warm_up() -> None:
    """Does nothing; once it has run, the fork server has finished its imports."""


def run_forker(
    link: socket.socket,
    orders: socket.socket,
    vocab: Vocab,
    progress: Sequence[Progress],
    quiet: bool,
) -> None:
    """Sends None over `link` once it is ready, or why it cannot use the tokenizer."""
    from maskd.worker import children

    confine.die_with_server()
    if quiet:
        confine.silence()
    try:
        shared = children.Shared.load(vocab, progress)
    except Exception as error:
        Pipe(link).send(f"bad tokenizer: {error}")
        return
    # Otherwise a garbage collection in a child would walk the vocabulary's objects, which would
    # stall a step and copy their shared pages.
    gc.freeze()
    # With SIGCHLD ignored, the kernel reaps the children that end.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    Pipe(link).send(None)
    while True:
        order, descriptors, _, _ = socket.recv_fds(orders, _MAX_ORDER_BYTES, _MAX_SOCKETS)
        if not os.fork():
            try:
                link.close()
                orders.close()
                confine.die_with_server()
                sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
                children.run(pickle.loads(order), shared, sockets)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)

"""The daemon's verdict on a finished output, which a serving engine must not wait for."""

import maskd_client as mc


def is_due(seq: mc.Sequence) -> bool:
    """Whether it ends in a stop token that only the daemon can confirm."""
    return seq._log.stop_unchecked


class Ending:
    """Takes the sequence over, and closes it."""

    def __init__(self, client: mc.Client, seq: mc.Sequence) -> None:
        self.seq, self._step = seq, client.step([seq])
        self._is_known = False

    def ready(self) -> bool:
        return self._is_known or self._step.ready()

    def error(self) -> mc.MaskdError | None:
        """Waits for the verdict, unless it is `ready`."""
        error, self._is_known = self.seq.error, True
        self.seq.close()
        return error

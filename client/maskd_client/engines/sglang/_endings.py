"""Holding a request's response back until the daemon has validated it.

SGLang ends the request as usual, so its place in the batch and its KV cache are free meanwhile.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT

from maskd_client.engines._serving.ending import Ending


class Endings:
    def __init__(self) -> None:
        # The scheduler, if it can defer a response.
        self.scheduler: Any = None
        # Those whose request has yet to leave its batch. Only then may a response be deferred.
        self._leaving: list[_Verdict] = []

    def can_hold(self, request: Any) -> bool:
        return self.scheduler is not None and request is not None and not request.beam_group

    def hold(self, request: Any, ending: Ending) -> None:
        request.defer_output = self.scheduler.output_streamer.defer_outputs = True
        self._leaving.append(_Verdict(request, ending))

    def hand_over(self) -> None:
        if not self._leaving:
            return
        leaving, self._leaving = self._leaving, []
        for verdict in leaving:
            request = verdict.request
            if request.owner_list is not None:
                self._leaving.append(verdict)
            elif request.finished() and not request.finished_output:
                self.scheduler.defer_response(request, verdict)
            else:
                # It was aborted, and SGLang has said so already.
                verdict.cancel()


class _Verdict:
    """SGLang's `ResponseCompletion`."""

    def __init__(self, request: Any, ending: Ending) -> None:
        self.request, self._ending = request, ending

    def done(self) -> bool:
        return self._ending.ready()

    def result(self) -> None:
        if error := self._ending.error():
            request, status = self.request, HTTPStatus.INTERNAL_SERVER_ERROR
            request.request_finish(FINISH_ABORT(str(error), status, "InternalServerError"))
            request.finished_reason, request.to_finish = request.to_finish, None

    def cancel(self) -> bool:
        self.request.defer_output = False
        self._ending.seq.close()
        return True

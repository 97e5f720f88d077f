"""Whose fault a failure is, so that clients retry only what can succeed."""

from http import HTTPStatus

import maskd_client as mc

_OF_THE_REQUEST = (mc.GrammarError, mc.UsageError, mc.ValidationFailed, mc.TokenRejected)


def status_of(error: BaseException) -> HTTPStatus:
    # The API server sends a format only until a daemon has said that it lacks it.
    if isinstance(error, _OF_THE_REQUEST) and not lacks_format(error):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.SERVICE_UNAVAILABLE


def lacks_format(error: BaseException | None) -> bool:
    return isinstance(error, mc.GrammarError) and error._cause == "tool_format"

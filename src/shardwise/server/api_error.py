"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException

from shardwise.errors import Closed, InvalidArgument, RankFailed

NOT_JSON = "The body must be a JSON object in UTF-8, sent with Content-Type: application/json."
# pydantic puts the member of a union that it tried into a fault's path.
_UNION_MEMBER = re.compile(r"str|int|constrained-str|[A-Z][a-z]\w*|[\w-]+\[.*")
_LONGEST_MESSAGE = 2000  # a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, error.detail)
        if isinstance(error, InvalidArgument):
            return ApiError(400, str(error), code="context_length_exceeded" if is_too_long(error) else None)
        return ApiError.restarting(error) if isinstance(error, RankFailed | Closed) else ApiError(500, str(error))

    @staticmethod
    def invalid(faults: Sequence[Mapping[str, Any]]) -> "ApiError":
        """From pydantic's errors. Of a union's members, it names the nearest miss."""
        fault = max(faults, key=lambda each: (each["type"] == "too_long", len(each["loc"])))
        if not fault["loc"]:
            return ApiError(400, f"{fault['msg']}." if fault["type"] == "unsupported" else NOT_JSON)
        field, *inner = map(str, fault["loc"])
        param = ".".join([field, *(each for each in inner if not _UNION_MEMBER.fullmatch(each[:200]))])[:200]
        if fault["type"] in ("extra_forbidden", "none_required"):
            return ApiError(400, f"{param} is not supported.", param, "unsupported_parameter")
        return ApiError(400, f"{param}: {fault['msg']}.", param)

    @staticmethod
    def restarting(cause: Exception) -> "ApiError":
        """A rank's traceback goes only to the log."""
        return ApiError(503, f"{str(cause).splitlines()[0]} The ranks are restarting; try again.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:_LONGEST_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def is_too_long(error: InvalidArgument) -> bool:
    return "context holds" in str(error)

"""Turns a servicer's exceptions into gRPC status codes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from groupmesh.errors import UserError
from groupmesh.v1.status_pb2 import Status

Context = grpc.aio.ServicerContext[Any, Any]
_CODES = {code.value[0]: code for code in grpc.StatusCode}
# A reason travels in a header, in which a byte may take three. A client that gets more than 8 KiB
# of headers may report RESOURCE_EXHAUSTED in place of the code, which reads as "try again".
_REASON_BYTES = 2500


class Refusal(Exception):
    """Ends a call with this code."""

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        # On a lone surrogate, as in a file's name, gRPC's abort would leave the call unanswered.
        super().__init__(reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore"))
        self.code = code


REFUSALS = (Refusal, UserError, grpc.aio.AioRpcError)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, reason)


def refusal_for(error: Exception) -> Refusal:
    """Returns the status of one of REFUSALS. An upstream call's status is passed on as it is."""
    if isinstance(error, grpc.aio.AioRpcError):
        return Refusal(error.code(), error.details() or "")
    if isinstance(error, Refusal):
        return error
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, str(error))


@asynccontextmanager
async def as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except REFUSALS as error:
        refusal = refusal_for(error)
        await context.abort(refusal.code, str(refusal))


def to_status(refusal: Refusal | None) -> Status:
    return Status(code=refusal.code.value[0], reason=str(refusal)) if refusal else Status()


def to_error(status: Status) -> grpc.aio.AioRpcError:
    """Returns what a call of its own would have raised."""
    code = _CODES.get(status.code, grpc.StatusCode.UNKNOWN)
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), status.reason)

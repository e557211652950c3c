"""Turns a servicer's exceptions into gRPC status codes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from groupmesh.errors import UserError

Context = grpc.aio.ServicerContext[Any, Any]


class Refusal(Exception):
    """Ends a call with this code."""

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, reason)


@asynccontextmanager
async def as_status(context: Context) -> AsyncIterator[None]:
    """An upstream call's status is passed on as it is."""
    try:
        yield
    except Refusal as refusal:
        await context.abort(refusal.code, str(refusal))
    except UserError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details() or "")

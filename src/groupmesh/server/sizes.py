"""How large a request to a shared service may be. A larger one is refused before it is parsed."""

import inspect
from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Any

from groupmesh.process.garbage import note_request
from groupmesh.rpc import MAX_MESSAGE_BYTES
from groupmesh.server.statuses import Context, as_status, require

#: Two million ids fit.
MAX_GENERATE_BYTES = 8 * 2**20
_DEFAULT_BYTES = 5 * 2**20
_LIMITS = {
    "GenerationService": MAX_GENERATE_BYTES,
    # These carry files, groups or batches.
    "RunService/UploadFile": MAX_MESSAGE_BYTES,
    "WorkService/SubmitGroup": MAX_MESSAGE_BYTES,
    "WorkService/BatchSubmitGroups": MAX_MESSAGE_BYTES,
    "AdapterService/Forward": MAX_MESSAGE_BYTES,
    "AdapterService/ForwardBackward": MAX_MESSAGE_BYTES,
    # A team's own workers serve these.
    "RolloutService": MAX_MESSAGE_BYTES,
    "RewardService": MAX_MESSAGE_BYTES,
    "EpisodeService": MAX_MESSAGE_BYTES,
}


def limit_of(method: str) -> int:
    """Takes a name such as RunService/GetRun."""
    return _LIMITS.get(method) or _LIMITS.get(method.partition("/")[0], _DEFAULT_BYTES)


@lru_cache(maxsize=256)
def bounded(handler: Any, method: str) -> Any:
    """Returns a handler that checks each request's size. A stream's refusal is raised where its
    servicer reads, so that has to be under `as_status`."""
    limit = limit_of(method)

    def parse(content: bytes) -> Any:
        note_request(len(content))
        require(len(content) <= limit, f"the request is above {limit >> 20} MiB")
        return handler.request_deserializer(content)

    if handler.request_streaming or limit >= MAX_MESSAGE_BYTES:
        return handler._replace(request_deserializer=parse)
    kind = "unary_stream" if handler.response_streaming else "unary_unary"
    behaviour = getattr(handler, kind)

    async def parsed(content: bytes, context: Context) -> Any:
        async with as_status(context):
            return parse(content)

    async def answer(content: bytes, context: Context) -> Any:
        return await behaviour(await parsed(content, context), context)

    async def stream(content: bytes, context: Context) -> AsyncIterator[Any]:
        async for response in behaviour(await parsed(content, context), context):
            yield response

    checking = stream if inspect.isasyncgenfunction(behaviour) else answer
    return handler._replace(request_deserializer=None, **{kind: checking})

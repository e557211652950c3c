"""Continues a sample whose stream broke, so that no token is repeated or lost."""

from collections.abc import Callable, Sequence

import grpc

from groupmesh import rpc
from groupmesh.protocol.seeds import derive_seed
from groupmesh.server.statuses import Refusal, to_error, to_status
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh_services.server.multiplex import Call


def go_on_after(request: GenerateRequest, tokens: Sequence[int]) -> None:
    """Makes the tokens part of the request's context."""
    if request.grammar:  # vLLM can only begin a grammar at its start.
        reason = "a constrained sample broke off, and must start again"
        raise to_error(to_status(Refusal(grpc.StatusCode.ABORTED, reason)))
    request.token_ids.extend(tokens)
    request.sampling.max_tokens -= len(tokens)
    # The same seed would repeat the first draws.
    request.seed = derive_seed(request.seed, len(tokens))


async def watched(
    generate: Callable[[GenerateRequest], Call],
    request: GenerateRequest,
    watch: Callable[[GenerateResponse], None],
) -> list[GenerateResponse]:
    """Returns the responses up to the first with a finish reason, which `watch` may give one to
    cancel the sampling. What it has been shown stands, even across an outage."""
    chunks: list[GenerateResponse] = []

    async def attempt() -> None:
        rest = GenerateRequest()
        rest.CopyFrom(request)
        if chunks:
            go_on_after(rest, [token for chunk in chunks for token in chunk.token_ids])
        call = generate(rest)
        try:
            async for chunk in call:
                chunks.append(chunk)
                watch(chunk)
                if chunk.finish_reason:
                    return
        finally:
            call.cancel()

    await rpc.outlast_outage(attempt, busy_too=True)
    return chunks

"""A scripted engine, for the services that sit in front of one."""

import asyncio

from groupmesh import rpc
from groupmesh.v1.generation_pb2 import GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceServicer
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP


class ScriptedEngine(GenerationServiceServicer):
    """Sends a token in each response. After the first it may wait for `proceed`, or fail."""

    def __init__(self, tokens=(7, 8), failure=None, fail_after=0):
        self.tokens, self.failure, self.fail_after = tokens, failure, fail_after
        self.requests, self.traces = [], []
        self.proceed, self.cancelled = asyncio.Event(), asyncio.Event()
        self.proceed.set()

    async def Generate(self, request, context):
        self.requests.append(request)
        self.traces.append(rpc.incoming_traceparent(context))
        for index, token in enumerate(self.tokens):
            if self.failure and index == self.fail_after:
                await context.abort(self.failure, "scripted failure")
            reason = FINISH_REASON_STOP if index == len(self.tokens) - 1 else None
            chunk = {"token_ids": [token], "logprobs": [-index], "policy": request.policy}
            try:
                await context.write(GenerateResponse(finish_reason=reason, **chunk))
                await self.proceed.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise

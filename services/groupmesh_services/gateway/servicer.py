"""Relays Generate streams to the engine that the router picks."""

from collections.abc import Sequence

import grpc

from groupmesh import rpc
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceServicer, GenerationServiceStub
from groupmesh_services.gateway.router import Router
from groupmesh_services.serving import Context
from groupmesh_services.statuses import as_status, require

MAX_SESSION_CHARACTERS = 512


class Gateway(GenerationServiceServicer):
    def __init__(self, engines: Sequence[str]) -> None:
        self.router = Router(engines)
        self._stubs = {address: GenerationServiceStub(rpc.connect(address)) for address in engines}

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        """Tries another engine only before the first token, so that none is ever sent twice."""
        metadata = rpc.trace_metadata(rpc.incoming_traceparent(context))
        down: set[str] = set()
        async with as_status(context):
            require(len(request.session) <= MAX_SESSION_CHARACTERS, "session is too long")
            while True:
                with self.router.route(request.session, down) as engine:
                    stream = self._stubs[engine].Generate(
                        request, timeout=context.time_remaining(), metadata=metadata
                    )
                    started = False
                    try:
                        async for response in stream:
                            started = True
                            # Not a generator, whose clean-up would wait for the garbage collector.
                            await context.write(response)
                        return
                    except grpc.aio.AioRpcError as error:
                        down.add(engine)
                        unavailable = error.code() == grpc.StatusCode.UNAVAILABLE
                        if started or not unavailable or len(down) == len(self._stubs):
                            raise
                    finally:
                        stream.cancel()

"""Both ends of GenerateMany, on which Generate calls share a stream and so its cost."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from groupmesh import rpc
from groupmesh.errors import describe
from groupmesh.server.sizes import MAX_GENERATE_BYTES
from groupmesh.server.statuses import (
    REFUSALS,
    Context,
    Refusal,
    as_status,
    refusal_for,
    to_error,
    to_status,
)
from groupmesh.v1 import generation_pb2 as pb
from groupmesh.v1.generation_pb2_grpc import GenerationServiceServicer, GenerationServiceStub
from groupmesh_services.server.outbox import Outbox

log = logging.getLogger(__name__)
# A stream takes new calls for only so long, because its token is checked once, as it opens, and
# because a server that drains waits for it. The server allows for a slow network or event loop.
_SHARED_SECONDS, _LATEST_START_SECONDS = 1.0, 10.0
# What a message may have around its one call.
_FRAMING_BYTES = 16
# After starting so many calls, a stream lets the others have the event loop.
_CALLS_AT_ONCE = 64
_ENDED_EARLY = Refusal(StatusCode.UNAVAILABLE, "the stream ended early")


class ManyServicer(GenerationServiceServicer):
    """Serves GenerateMany with a subclass's Generate, which must answer by `context.write`."""

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        raise NotImplementedError

    async def GenerateMany(self, requests: object, context: Context) -> None:
        opened = time.monotonic()
        outbox: Outbox[pb.CallReply] = Outbox()
        running: dict[int, asyncio.Task[None]] = {}

        async def answer(call: pb.CallRequest, inner: _CallContext) -> None:
            try:
                if time.monotonic() - opened > _LATEST_START_SECONDS:
                    raise Refusal(StatusCode.UNAVAILABLE, "this stream takes no more calls")
                if not call.timeout_seconds >= 0:
                    raise Refusal(StatusCode.INVALID_ARGUMENT, "timeout_seconds is negative")
                await inner.in_time(self.Generate(call.request, inner))
            except REFUSALS as error:
                inner.fail(refusal_for(error))
            except Exception as error:
                log.exception("Generate failed")
                inner.fail(Refusal(StatusCode.UNKNOWN, describe(error)))
            finally:
                if running.get(call.id) is asyncio.current_task():  # Or the caller has let go.
                    del running[call.id]
                    inner.fail(_ENDED_EARLY)

        async def read() -> None:
            while (message := await context.read()) is not grpc.aio.EOF:
                for count, call in enumerate(message.calls, 1):
                    if count % _CALLS_AT_ONCE == 0:
                        await asyncio.sleep(0)
                        await outbox.room()
                    if earlier := running.pop(call.id, None):
                        earlier.cancel()
                    if call.HasField("request"):
                        inner = _CallContext(call, outbox)
                        running[call.id] = asyncio.create_task(answer(call, inner))
                await outbox.room()  # A caller that does not read may not pile up answers.
            await asyncio.gather(*running.values())
            outbox.close()

        async def write() -> None:
            while replies := await outbox.take():
                await context.write(pb.GenerateManyResponse(replies=replies))

        try:
            async with as_status(context):
                await rpc.gather([read(), write()])
        finally:
            for task in running.values():
                task.cancel()


class _CallContext:
    """As much of gRPC's context as Generate uses."""

    def __init__(self, call: pb.CallRequest, outbox: Outbox[pb.CallReply]) -> None:
        self._id, self._traceparent, self._outbox = call.id, call.traceparent, outbox
        self._deadline = time.monotonic() + call.timeout_seconds if call.timeout_seconds else None
        self._ended = False

    def invocation_metadata(self) -> Sequence[tuple[str, str]]:
        return rpc.trace_metadata(self._traceparent)

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    async def write(self, response: pb.GenerateResponse) -> None:
        self._ended = bool(response.finish_reason)
        self._send(pb.CallReply(id=self._id, response=response))

    async def abort(self, code: StatusCode, details: str = "") -> NoReturn:
        raise Refusal(code, details)

    async def in_time(self, work: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(self.time_remaining()) as limit:
                await work
        except TimeoutError:
            if not limit.expired():
                raise
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, "the deadline has passed") from None

    def fail(self, refusal: Refusal) -> None:
        if not self._ended:
            self._ended = True
            self._send(pb.CallReply(id=self._id, failure=to_status(refusal)))

    def _send(self, reply: pb.CallReply) -> None:
        self._outbox.put(reply, reply.ByteSize())


class ManyStub:
    """Its Generate is used like a stub's, except that only the server enforces the timeout."""

    def __init__(self, stub: GenerationServiceStub) -> None:
        self._stub = stub
        self._ids = itertools.count(1)
        self._latest: _Stream | None = None
        # The event loop does not keep a task alive.
        self._tasks: set[asyncio.Task[None]] = set()

    def Generate(
        self,
        request: pb.GenerateRequest,
        timeout: float | None = None,
        metadata: Sequence[tuple[str, str]] = (),
    ) -> "Call":
        if not self._latest or not self._latest.takes_calls:
            stream, self._latest = self._stub.GenerateMany(), _Stream()
            self._tasks.add(task := asyncio.create_task(self._latest.run(stream)))
            task.add_done_callback(self._tasks.discard)
        call = pb.CallRequest(
            id=next(self._ids),
            traceparent=dict(metadata).get("traceparent", ""),
            timeout_seconds=0 if timeout is None else max(timeout, 1e-9),
        )
        call.request.CopyFrom(request)  # A constructor would encode and parse every token.
        return self._latest.start(call)


@dataclass(eq=False)
class Call:
    _stream: "_Stream"
    _id: int
    _replies: asyncio.Queue[pb.CallReply]

    async def __aiter__(self) -> AsyncIterator[pb.GenerateResponse]:
        while not (response := await self.read()).finish_reason:
            yield response
        yield response

    async def read(self) -> pb.GenerateResponse:
        """Reads responses, until one has a finish reason. After `cancel` it raises CANCELLED."""
        reply = await self._replies.get()
        if reply.HasField("failure"):
            raise to_error(reply.failure)
        return reply.response

    def cancel(self) -> None:
        self._stream.cancel(self._id)


class _Stream:
    def __init__(self) -> None:
        self.takes_calls = True
        self._open: dict[int, asyncio.Queue[pb.CallReply]] = {}
        self._outbox: Outbox[pb.CallRequest] = Outbox()

    def start(self, call: pb.CallRequest) -> Call:
        replies = self._open[call.id] = asyncio.Queue()
        if (size := call.ByteSize()) > MAX_GENERATE_BYTES - _FRAMING_BYTES:
            self._fail(call.id, Refusal(StatusCode.INVALID_ARGUMENT, "the request is too large"))
        else:
            self._outbox.put(call, size)
        return Call(self, call.id, replies)

    def cancel(self, number: int) -> None:
        if number in self._open:
            self._outbox.put(pb.CallRequest(id=number), _FRAMING_BYTES)
            self._fail(number, Refusal(StatusCode.CANCELLED, "the call was cancelled"))

    async def run(self, stream: Any) -> None:
        retiring = asyncio.get_running_loop().call_later(_SHARED_SECONDS, self._retire)
        ending = _ENDED_EARLY
        try:
            await self._exchange(stream)
        except grpc.aio.AioRpcError as error:
            # A write that finds the connection gone makes grpcio report INTERNAL.
            if error.code() != StatusCode.INTERNAL:
                ending = refusal_for(error)
        finally:
            retiring.cancel()
            self.takes_calls = False
            for number in list(self._open):
                self._fail(number, ending)

    async def _exchange(self, stream: Any) -> None:
        async def write() -> None:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # Reading says why.
                while calls := await self._outbox.take():
                    message = pb.GenerateManyRequest()
                    for call in calls:
                        message.calls.add().CopyFrom(call)
                    await stream.write(message)
                await stream.done_writing()

        writing = asyncio.create_task(write())
        try:
            while (message := await stream.read()) is not grpc.aio.EOF:
                for reply in message.replies:
                    self._deliver(reply)
        finally:
            writing.cancel()
            stream.cancel()

    def _deliver(self, reply: pb.CallReply) -> None:
        if replies := self._open.get(reply.id):
            replies.put_nowait(reply)
            if reply.response.finish_reason or reply.HasField("failure"):
                del self._open[reply.id]
                self._close_if_spent()

    def _fail(self, number: int, refusal: Refusal) -> None:
        self._deliver(pb.CallReply(id=number, failure=to_status(refusal)))

    def _retire(self) -> None:
        self.takes_calls = False
        self._close_if_spent()

    def _close_if_spent(self) -> None:
        """Closes the stream once its last call has ended.

        Any sooner, and its calls could not be cancelled.
        """
        if not self.takes_calls and not self._open:
            self._outbox.close()

"""Calls that share a GenerateMany stream stay apart."""

import asyncio

import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.server.access import Guard
from groupmesh.server.serving import start_server
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP
from groupmesh_services.server import multiplex
from groupmesh_services.server.multiplex import ManyServicer, ManyStub
from groupmesh_services.server.outbox import Outbox


class Echo(ManyServicer):
    """Does what the request's session says, and then returns its tokens."""

    def __init__(self):
        self.streams = 0
        self.proceed, self.waiting, self.cancelled, self.closed = (
            asyncio.Event() for _ in range(4)
        )

    async def GenerateMany(self, requests, context):
        self.streams += 1
        await super().GenerateMany(requests, context)
        self.closed.set()

    async def Generate(self, request, context):
        match request.session:
            case "refuse":
                await context.abort(StatusCode.NOT_FOUND, "refused")
            case "raise":
                raise RuntimeError("a bug")
            case "vanish":
                raise asyncio.CancelledError
            case "return":
                return
            case "wait":
                self.waiting.set()
                try:
                    await self.proceed.wait()
                except asyncio.CancelledError:
                    self.cancelled.set()
                    raise
        await context.write(
            GenerateResponse(token_ids=request.token_ids, finish_reason=FINISH_REASON_STOP)
        )


@pytest.fixture
async def echo(serve, monkeypatch):
    monkeypatch.setattr(multiplex, "_SHARED_SECONDS", 600)
    server = Echo()
    server.stub = ManyStub(GenerationServiceStub((await serve(server))[1]))
    return server


def start(stub, session="", token=1, **options):
    return stub.Generate(GenerateRequest(session=session, token_ids=[token]), **options)


async def outcome(call):
    try:
        return (await call.read()).token_ids[0]
    except AioRpcError as error:
        return error.code()


async def test_each_call_on_a_stream_gets_its_own_answer_or_failure(echo):
    slow = start(echo.stub, "wait", 9)
    sessions = ["", "refuse", "raise", "vanish", "return", ""]
    calls = [start(echo.stub, session, token) for token, session in enumerate(sessions)]
    assert await asyncio.gather(*map(outcome, calls)) == [
        0,
        StatusCode.NOT_FOUND,
        StatusCode.UNKNOWN,
        StatusCode.UNAVAILABLE,
        StatusCode.UNAVAILABLE,
        5,
    ]
    echo.proceed.set()
    assert await outcome(slow) == 9 and echo.streams == 1


@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_a_cancellation_or_a_deadline_stops_one_call(echo, timeout):
    other, call = start(echo.stub, "wait"), start(echo.stub, "wait", timeout=timeout)
    await echo.waiting.wait()
    if not timeout:
        call.cancel()
    await echo.cancelled.wait()
    echo.proceed.set()
    code = StatusCode.DEADLINE_EXCEEDED if timeout else StatusCode.CANCELLED
    assert (await outcome(call), await outcome(other)) == (code, 1)


async def test_an_old_stream_takes_no_new_call_and_ends_with_its_last(echo, monkeypatch):
    monkeypatch.setattr(multiplex, "_SHARED_SECONDS", 0)
    old = start(echo.stub, "wait")
    await echo.waiting.wait()
    monkeypatch.setattr(multiplex, "_SHARED_SECONDS", 600)
    assert await outcome(start(echo.stub)) == 1
    assert echo.streams == 2 and not echo.closed.is_set()
    old.cancel()
    await asyncio.gather(echo.cancelled.wait(), echo.closed.wait())


async def test_a_stream_that_is_kept_open_does_not_outlive_its_tokens_check(echo, monkeypatch):
    assert await outcome(start(echo.stub)) == 1
    monkeypatch.setattr(multiplex, "_LATEST_START_SECONDS", 0)
    assert await outcome(start(echo.stub)) == StatusCode.UNAVAILABLE


async def test_a_request_that_is_too_large_fails_alone(echo, monkeypatch):
    monkeypatch.setattr(multiplex, "MAX_GENERATE_BYTES", 100)
    calls = start(echo.stub, "x" * 100), start(echo.stub)
    assert await asyncio.gather(*map(outcome, calls)) == [StatusCode.INVALID_ARGUMENT, 1]


async def test_a_wrong_token_fails_every_call(serve):
    address, _ = await serve(Echo(), guard=Guard("right"))
    async with rpc.connect(address, "wrong") as channel:
        stub = ManyStub(GenerationServiceStub(channel))
        for _ in range(50):
            with pytest.raises(AioRpcError) as caught:
                await rpc.collect(stub.Generate, GenerateRequest())
            assert caught.value.code() == StatusCode.UNAUTHENTICATED


async def test_calls_outlast_their_server():
    server, port = await start_server("127.0.0.1:0", first := Echo())
    async with rpc.connect(address := f"127.0.0.1:{port}") as channel:
        stub = ManyStub(GenerationServiceStub(channel))
        requests = (GenerateRequest(session="wait", token_ids=[n]) for n in range(3))
        answers = asyncio.gather(*(rpc.collect(stub.Generate, request) for request in requests))
        await first.waiting.wait()
        await server.stop(None)
        await first.cancelled.wait()
        server, _ = await start_server(address, second := Echo())
        second.proceed.set()
        assert [response.token_ids for (response,) in await answers] == [[0], [1], [2]]
    await server.stop(None)


async def test_an_outbox_gives_bounded_batches_in_order():
    outbox = Outbox()
    for name, size in (("a", 1), ("b", 1), ("large", 2**21), ("c", 1)):
        outbox.put(name, size)
    outbox.close()
    room = asyncio.create_task(outbox.room())
    assert await outbox.take() == ["a", "b"]
    await asyncio.sleep(0)
    assert not room.done()
    assert [await outbox.take() for _ in range(3)] == [["large"], ["c"], []]
    await room

import asyncio

import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from groupmesh import rpc
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import Gateway
from tests.support.engines import ScriptedEngine


def test_the_least_loaded_engine_takes_a_new_session_and_keeps_it():
    router = Router("ab")
    with router.route("s") as first, router.route("s") as sibling, router.route("t") as other:
        assert (first, sibling, other) == ("a", "a", "b")
        with router.route("") as anonymous:
            assert anonymous == "b"
    assert router.in_flight == {"a": 0, "b": 0}


def test_the_least_recently_used_session_is_forgotten():
    router = Router("ab", max_sessions=2)
    for session in ("old", "idle", "old", "new"):
        with router.route(session, avoid="a" if session != "new" else ""):
            pass
    with router.route("old") as kept, router.route("idle") as forgotten:
        assert (kept, forgotten) == ("b", "a")


@pytest.fixture
def gateway_for(serve):
    async def start(*engines):
        gateway = Gateway([(await serve(engine))[0] for engine in engines])
        return gateway, GenerationServiceStub((await serve(gateway))[1])

    return start


async def test_an_unavailable_engine_is_passed_over_and_the_trace_goes_along(gateway_for):
    healthy = ScriptedEngine()
    _, stub = await gateway_for(ScriptedEngine(failure=StatusCode.UNAVAILABLE), healthy)
    stream = stub.Generate(GenerateRequest(session="s"), metadata=rpc.trace_metadata("00-a-b-01"))
    assert [list(chunk.token_ids) async for chunk in stream] == [[7], [8]]
    assert healthy.traces == ["00-a-b-01"]


@pytest.mark.parametrize(
    ("code", "after"), [(StatusCode.UNAVAILABLE, 1), (StatusCode.INVALID_ARGUMENT, 0)]
)
async def test_a_begun_stream_or_a_bad_request_is_not_tried_again(gateway_for, code, after):
    spare = ScriptedEngine()
    gateway, stub = await gateway_for(ScriptedEngine(failure=code, fail_after=after), spare)
    with pytest.raises(AioRpcError) as caught:
        async for _ in stub.Generate(GenerateRequest()):
            pass
    assert caught.value.code() == code and not spare.requests
    assert not any(gateway.router.in_flight.values())


async def test_cancellation_reaches_the_engine_and_frees_its_place(gateway_for):
    engine = ScriptedEngine()
    engine.proceed.clear()
    gateway, stub = await gateway_for(engine)
    stream = stub.Generate(GenerateRequest())
    await stream.read()
    assert sum(gateway.router.in_flight.values()) == 1
    stream.cancel()
    await asyncio.wait_for(engine.cancelled.wait(), 30)
    assert sum(gateway.router.in_flight.values()) == 0


async def test_a_server_has_health_and_reflection(serve):
    _, channel = await serve(Gateway([]))
    name = "groupmesh.v1.GenerationService"
    health = await health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=name)
    )
    assert health.status == health.SERVING
    requests = [reflection_pb2.ServerReflectionRequest(file_containing_symbol=name)]
    stream = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
    assert (
        b"generation.proto"
        in (await stream.read()).file_descriptor_response.file_descriptor_proto[0]
    )

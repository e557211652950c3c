import asyncio
import os
import socket
import struct

import grpc
import pytest
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.errors import UserError
from groupmesh.local.ports import is_listening
from groupmesh.rpc import credentials
from groupmesh.server import serving
from groupmesh.server.access import Guard
from groupmesh.server.http_routes import application
from groupmesh.server.serving import start_server
from groupmesh.server.statuses import as_status
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceServicer, GenerationServiceStub
from tests.support.certificates import certificate
from tests.support.commands import groupmesh
from tests.support.engines import ScriptedEngine


def test_serving_beyond_loopback_needs_a_token():
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("GROUPMESH")
    }
    for option in ("--listen", "--http"):
        refused = groupmesh("serve", "gateway", f"{option}=0.0.0.0:0", code=2, env=environment)
        assert "anyone could use 0.0.0.0:0" in refused.stderr


async def test_a_service_learns_the_port_that_it_was_left_to_choose():
    port = asyncio.get_running_loop().create_future()

    async def until_reached():
        assert is_listening(f"127.0.0.1:{await port}")

    arguments, guard = serving.argument_parser("").parse_args([]), Guard("", None)
    await serving.serve(
        arguments, guard, application(guard), [], until_reached(), on_port=port.set_result
    )


async def test_tls_with_client_certificates(serve, tmp_path, monkeypatch):
    public, key = certificate(tmp_path, "DNS:mesh")
    for name, value in {
        "KEY": key,
        "CERT": public,
        "CA": public,
        "CLIENT_CA": public,
        "NAME": "mesh",
    }.items():
        monkeypatch.setenv(f"GROUPMESH_TLS_{name}", value)
    address, channel = await serve(ScriptedEngine())
    assert await GenerationServiceStub(channel).Generate(GenerateRequest()).read()
    for dropped in (["KEY", "CERT"], ["CA"]):
        for name in dropped:
            monkeypatch.delenv(f"GROUPMESH_TLS_{name}")
        async with rpc.connect(address) as channel:
            with pytest.raises(AioRpcError):
                await GenerationServiceStub(channel).Generate(GenerateRequest()).read()


class Failing(GenerationServiceServicer):
    def __init__(self, error):
        self._error = error

    async def Generate(self, request, context):
        async with as_status(context):
            raise self._error


async def failure_on(channel):
    with pytest.raises(AioRpcError) as caught:
        await GenerationServiceStub(channel).Generate(GenerateRequest(), timeout=10).read()
    return caught.value


@pytest.mark.parametrize(
    "rest", ["x" * 20_000, "字" * 2000, "\udcff"], ids=["long", "wide", "surrogate"]
)
async def test_a_refusal_keeps_its_code_whatever_its_reason(serve, rest):
    address, _ = await serve(Failing(UserError(f"no such {rest}")))
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as stock:
        error = await failure_on(stock)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().startswith("no such ")


async def test_a_long_exception_does_not_pass_for_a_full_queue(serve):
    _, channel = await serve(Failing(ValueError("x" * 20_000)))
    assert (await failure_on(channel)).code() == grpc.StatusCode.UNKNOWN


@pytest.mark.parametrize("half", ["KEY", "CERT"])
def test_half_of_a_client_certificate_is_refused(half, monkeypatch):
    for name in ("CA", half):
        monkeypatch.setenv(f"GROUPMESH_TLS_{name}", __file__)
    with pytest.raises(UserError, match="needs both"):
        credentials.for_client()


class NameServer(asyncio.DatagramProtocol):
    """Gives `host` for every A record that it is asked for, and has no other records."""

    host = "127.0.0.1"

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, sender):
        question = query[12 : query.index(0, 12) + 5]
        answers = int(question[-4:-2] == b"\0\1")
        header = query[:2] + struct.pack(">5H", 0x8180, 1, answers, 0, 0)
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.host)
        self._transport.sendto(header + question + record * answers, sender)


async def test_a_server_that_moves_is_found_again_soon():
    transport, names = await asyncio.get_running_loop().create_datagram_endpoint(
        NameServer, ("127.0.0.1", 0)
    )
    old, port = await start_server("127.0.0.1:0")
    new, _ = await start_server(f"127.0.0.2:{port}")
    target = f"dns://127.0.0.1:{transport.get_extra_info('sockname')[1]}/mesh.test:{port}"
    try:
        async with rpc.connect(target) as channel, asyncio.timeout(15):
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            await check(b"")
            await old.stop(None)
            await asyncio.sleep(0.2)
            names.host = "127.0.0.2"
            await rpc.call(check, b"")
    finally:
        await asyncio.gather(old.stop(None), new.stop(None))
        transport.close()

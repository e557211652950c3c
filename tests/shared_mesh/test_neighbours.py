"""What one team sends is refused before it costs the others anything."""

import gzip
import json
import queue
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pyarrow
import pyarrow.parquet
import pytest
from google.protobuf import message_factory
from grpc import StatusCode

from groupmesh import rpc
from groupmesh.errors import UserError
from groupmesh.server.sizes import limit_of
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.runs_pb2 import CreateRunRequest, UploadFileRequest
from groupmesh_services.server import apis
from tests.shared_mesh.test_access import methods_at

SERVICES = ("coordinator", "gateway", "engine", "tinker")


@contextmanager
def within_memory(mesh, megabytes):
    """No shared service grows by more than this, or is replaced."""
    processes = [mesh.find(f"-m groupmesh_services.{role}") for role in SERVICES]
    processes.append(mesh.find("-m groupmesh_trainer.shared"))
    before, done = [p.memory_info().rss for p in processes], threading.Event()
    peaks = list(before)

    def watch():
        while not done.wait(0.01):
            peaks[:] = map(max, peaks, (p.memory_info().rss for p in processes))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    grown = {
        p.cmdline()[2]: (a - b) >> 20 for p, a, b in zip(processes, peaks, before, strict=True)
    }
    assert max(grown.values()) < megabytes, grown
    assert all(process.is_running() for process in processes)


def filled(kind, size):
    """A request whose first list or text is as long as fits, and is aimed at blue's own run."""
    own = {"parent": "teams/blue", "name": "teams/blue/runs/main", "run": "teams/blue/runs/main"}
    for field in kind.fields:
        request = message_factory.GetMessageClass(kind)(
            **{k: v for k, v in own.items() if k in kind.fields_by_name}
        )
        if field.is_repeated and field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64):
            yield request.SerializeToString() + encoded(field.number, b"\x05" * size)
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            yield request.SerializeToString() + encoded(field.number, b"a" * size)
        elif field.is_repeated and field.message_type:
            yield request.SerializeToString() + encoded(field.number, b"") * (size // 64)


def encoded(number, content):
    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    return varint(number << 3 | 2) + varint(len(content)) + content


def code_after(channel, method, request):
    try:
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        next(call(iter([request]), timeout=20), None)
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


def test_every_rpc_bears_its_largest_requests_and_refuses_larger_ones(mesh, trained):
    walked = set()
    with within_memory(mesh, 400):
        for address in (mesh.address, mesh.gateway, mesh.shared_trainer):
            for method in methods_at(address, mesh.token("admin")):
                limit = limit_of(f"{method.containing_service.name}/{method.name}")
                for role in ("member", "worker"):
                    with rpc.connect_blocking(address, "") as plain:
                        channel = rpc.signed(plain, mesh.token(f"blue.{role}"))
                        if code_after(channel, method, b"\xff") == StatusCode.PERMISSION_DENIED:
                            continue
                        walked.add(method.name)
                        if limit < rpc.MAX_MESSAGE_BYTES:
                            too_large = encoded(1000, bytes(limit))
                            assert (
                                code_after(channel, method, too_large)
                                == StatusCode.INVALID_ARGUMENT
                            ), method.name
                        if method.name in ("DeleteRun", "CancelRun"):
                            continue
                        for request in filled(method.input_type, min(limit, 2**23) - 1000):
                            code = code_after(channel, method, request)
                            assert code not in (StatusCode.UNKNOWN, StatusCode.DEADLINE_EXCEEDED), (
                                method.name
                            )
                        break
    assert {"Generate", "Sync", "CreateRun", "ForwardBackward", "SetValue", "ReadLogs"} < walked


def test_ids_that_cannot_fit_are_refused_and_not_billed(mesh, trained):
    stub = GenerationServiceStub(rpc.connect_blocking(mesh.gateway, mesh.token("blue.member")))
    with within_memory(mesh, 300):
        for count, reason in ((60 * 2**20, "above 8 MiB"), (2**22, "the model's context is")):
            request = GenerateRequest.FromString(encoded(1, b"\x05" * count))
            with pytest.raises(grpc.RpcError, match=reason) as caught:
                next(stub.Generate(request))
            assert caught.value.code() == StatusCode.INVALID_ARGUMENT
    time.sleep(2.5)  # For the gateway's next report.
    assert mesh.client("blue").usage().context_tokens < 2**22


def post(url, token, body):
    headers = {"Authorization": f"Bearer {token}", "X-API-Key": f"tml-{token}"}
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=20).status
    except urllib.error.HTTPError as error:
        return error.code


def test_every_route_refuses_what_is_too_large(mesh, trained):
    asked = {"model": "main", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    tool = {"type": "function", "function": {"name": "f", "description": "a b " * (15 * 2**18)}}
    bodies = [
        json.dumps(asked | {"messages": [{"role": "user", "content": "a b " * 2**19}]}).encode(),
        json.dumps(asked | {"tools": [tool]}).encode(),
        b'{"model": "main", "messages": [' + b"[]," * 5_000_000 + b"[]]}",
    ]
    urls = [mesh.base_url.removesuffix("/v1") + path for path in apis.ROUTES]
    urls += [
        f"{mesh.tinker_url}/api/v1/{path}"
        for path in ("asample", "create_model", "forward_backward", "optim_step")
    ]
    with within_memory(mesh, 200):
        for url in urls:
            assert {post(url, mesh.token("blue.member"), body) for body in bodies} == {400}, url


def submit_rows(client, model, file):
    spec = {"model": str(model), "data": {"train": f"{client._upload([file])}/{file.name}"}}
    request = CreateRunRequest(parent=client.parent, config_json=json.dumps(spec))
    client._call(client._runs.CreateRun, request)


def test_files_that_swell_are_refused(mesh, tmp_path):
    mesh.command("admin", "teams", "set", "green", "--max-bytes=1000000")
    token = mesh.command("admin", "teams", "token", "member", "--team=green").stdout.strip()
    client = type(mesh.client("red"))(mesh.address, token)
    line = json.dumps({"prompt": "a" * 100_000, "answer": "1"}) + "\n"
    (packed := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(line.encode() * 200))
    # One row holds the same megabyte 4,000 times.
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 4000, ["a" * 2**20])
    table = pyarrow.table(
        {"prompt": ["a"], "answer": pyarrow.ListArray.from_arrays([0, 4000], repeated)}
    )
    pyarrow.parquet.write_table(
        table, wide := tmp_path / "a.parquet", compression="zstd", store_schema=False
    )
    with within_memory(mesh, 50):
        for file, reason in ((packed, "no room"), (wide, "more than 1024 MiB")):
            with pytest.raises(UserError, match=reason):
                submit_rows(client, mesh.model, file)
    assert client.usage().stored_bytes < 100_000


def test_an_upload_that_stalls_holds_up_no_other(mesh, tmp_path):
    client, pieces = mesh.client("blue"), queue.SimpleQueue()
    pieces.put(UploadFileRequest(parent="teams/blue", folder="stalls", name="a.csv", size=1))
    stalled = ThreadPoolExecutor(1).submit(client._runs.UploadFile, iter(pieces.get, None))
    (file := tmp_path / "b.csv").write_text("prompt\nHi\n")
    assert client._upload([file]) and not stalled.done()
    pieces.put(UploadFileRequest(content=b"a"))
    pieces.put(None)
    assert stalled.result().path == "stalls/a.csv"

import functools
import json
import os
import shutil

import pytest
import torch

from groupmesh import rpc
from groupmesh.process.hardware import gpu_ids
from groupmesh.server.serving import start_server
from tests.support.models import make_model
from tests.support.redis_servers import RedisServer
from tests.support.vision import make_vision_model

torch.set_num_threads(1)
# The tests start hundreds of processes, each of which would compile its modules again. Two tests
# run at once, and torch's threads spin while they wait for a core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Fixtures that are slow to make. The tests that share one stay on one worker.
SHARED = ("mesh", "healthy", "trained", "process")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if shared := [name for name in SHARED if name in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(shared[0]))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of an architecture."""

    @functools.cache
    def folder(architecture="llama"):
        return make_model(tmp_path_factory.mktemp(architecture), architecture)

    return folder


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return functools.cache(lambda kind: make_vision_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def roomy(tiny, tmp_path_factory):
    """A byte tokenizer needs a long context for a few tools."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("roomy") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 10_000}))
    return folder


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.fixture
async def serve():
    """Starts a real gRPC server for the servicers, and gives its address and a channel."""
    started = []

    async def start(*servicers, guard=None):
        server, port = await start_server("127.0.0.1:0", *servicers, guard=guard)
        address = f"127.0.0.1:{port}"
        started.append((server, rpc.connect(address)))
        return address, started[-1][1]

    yield start
    for server, channel in started:
        await channel.close()
        await server.stop(None)


def pytest_terminal_summary(terminalreporter, config):
    """For the make targets that print their figures."""
    if config.option.verbose > 0:
        for report in terminalreporter.stats.get("passed", []):
            for _, figures in report.user_properties:
                terminalreporter.line(f"{report.head_line}: {figures}")


@pytest.fixture(autouse=True)
def forget_gpus():
    """Or a GPU that one test's nvidia-smi made up would stay for all later tests."""
    yield
    gpu_ids.cache_clear()


@pytest.fixture
def threads():
    """Gives torch, and so the C kernels, several threads."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(params=["8 float32", "16 float32", "16 bfloat16"])
def avx_dtype(request, monkeypatch):
    """Selects each build of the kernels for AVX that this processor can run."""
    import torch

    from groupmesh.models.native import avx

    lanes, name = request.param.split()
    has, dtype = torch.cpu.get_capabilities().get, getattr(torch, name)
    is_used = name == "float32" or (has("avx512_bf16") and not has("amx_bf16"))
    if int(lanes) > avx.LANES or not is_used:
        pytest.skip("this processor does not use that build")
    monkeypatch.setattr(avx, "LANES", int(lanes))
    assert avx.suits(torch.ones(1, dtype=dtype)), "the kernels did not compile"
    return dtype

import asyncio
import os

import pytest

from groupmesh.config.shared_engine import engine_config
from groupmesh.errors import UserError
from groupmesh.models.loading import pick_device, pick_dtype
from groupmesh.process import hardware
from groupmesh_services.engine import policies, vllm_process
from groupmesh_services.engine.vllm_process import VllmProcess, serve_arguments
from tests.support.builders import make_config
from tests.support.models import make_model


def test_vllm_gets_the_trainers_precision_and_room_for_its_adapter(tiny):
    config = make_config(tiny(), dtype="auto", trainer__lora={"rank": 20})
    dtype = str(pick_dtype("auto", pick_device())).removeprefix("torch.")
    assert {f"--dtype={dtype}", "--max-lora-rank=32"} < set(serve_arguments(tiny(), config, False))


def test_on_a_gpu_an_adapter_is_refused_in_float32(tiny):
    with pytest.raises(UserError, match="no adapter in float32"):
        serve_arguments(tiny(), make_config(tiny(), dtype="float32", trainer__lora={}), True)
    assert serve_arguments(tiny(), make_config(tiny(), dtype="float32", trainer__lora=None), True)


@pytest.mark.parametrize(
    ("gpus", "settings", "share"),
    [
        (2, {}, 0.9),
        (1, {}, 0.8),
        (1, {"rollout__max_staleness": 1}, 0.5),
        (2, {"trainer__max_nodes": 2}, 0.8),
        (1, {"engine__replicas": 2}, 0.4),
        (1, {"engine__share_gpu": False}, 0.9),
        (1, {"engine__gpu_share": 0.7}, 0.7),
    ],
)
def test_it_leaves_room_for_whatever_else_is_on_its_gpu(tiny, monkeypatch, gpus, settings, share):
    for module in (hardware, vllm_process):
        monkeypatch.setattr(module, "gpu_ids", lambda: list(map(str, range(gpus))))
    config = make_config(tiny(), dtype="bfloat16", engine__kind="vllm", **settings)
    assert f"--gpu-memory-utilization={share}" in serve_arguments(tiny(), config, True)


async def what_it_wrote(process, seen):
    await process.start()
    try:
        async with asyncio.timeout(30):
            while not seen.exists():
                await asyncio.sleep(0.02)
    finally:
        await process.stop()
    return seen.read_text()


async def test_it_finds_its_environments_programs_and_inherits_no_key(tiny, tmp_path, monkeypatch):
    program, seen = tmp_path / "own/vllm", tmp_path / "seen"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$VLLM_API_KEY$PATH" > {seen}.new; mv {seen}.new {seen}\n')
    program.chmod(0o700)
    (tmp_path / "link").symlink_to(program)
    monkeypatch.setenv("VLLM_API_KEY", "another server's")
    config = make_config(tiny(), engine={"kind": "vllm", "command": str(tmp_path / "link")})
    written = await what_it_wrote(VllmProcess(tiny(), config, 0, None), seen)
    assert written == f"{program.parent}:{os.environ['PATH']}\n"


@pytest.mark.parametrize(
    ("has_nvcc", "capability", "own", "backends"),
    [
        (True, "10.0", [], []),
        (False, "9.0", [], ["triton"]),
        (False, "10.3", [], ["triton", "TRITON_ATTN"]),
        (False, "10.0", ["--attention-backend=FLASHINFER"], ["triton", "FLASHINFER"]),
    ],
)
async def test_on_a_gpu_it_takes_no_kernel_that_needs_a_missing_compiler(
    tiny, tmp_path, monkeypatch, has_nvcc, capability, own, backends
):
    seen, programs = tmp_path / "seen", tmp_path / "bin"
    scripts = {
        "vllm": f'echo "$VLLM_USE_FLASHINFER_SAMPLER $*" > {seen}.new; mv {seen}.new {seen}',
        "nvidia-smi": f"echo {capability}",
    }
    programs.mkdir()
    for name, text in (scripts | ({"nvcc": ""} if has_nvcc else {})).items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(vllm_process, "gpu_ids", lambda: ["0"])
    monkeypatch.setattr(vllm_process, "gpus_of_engine", lambda *_: ["0"])
    engine = {"kind": "vllm", "command": str(programs / "vllm"), "gpu_share": 0.5, "arguments": own}
    process = VllmProcess(tiny(), make_config(tiny(), dtype="bfloat16", engine=engine), 0, None)
    sampler, *arguments = (await what_it_wrote(process, seen)).split()
    assert sampler == "0"
    assert [given.partition("=")[2] for given in arguments if "-backend=" in given] == backends


def test_it_evicts_no_adapter_that_counts_as_loaded(tiny):
    config = make_config(tiny(), trainer__lora={}, rollout__max_staleness=1)
    assert f"--max-cpu-loras={3 + policies._IDLE_ADAPTERS}" in serve_arguments(
        tiny(), config, False
    )
    # vLLM refuses fewer on the host than in a batch.
    config = make_config(tiny(), trainer__lora={}, engine__arguments=["--max-loras=16"])
    assert "--max-cpu-loras" not in " ".join(serve_arguments(tiny(), config, False))


def test_a_shared_engine_has_room_for_more_than_a_default_run(tmp_path):
    def last_values(*settings):
        config = engine_config([f"model={model}", "dtype=float32", *settings])
        return dict(given.partition("=")[::2] for given in serve_arguments(model, config, False))

    model = make_model(tmp_path, max_position_embeddings=32768)
    flags = "--max-model-len", "--max-lora-rank", "--max-loras", "--max-cpu-loras"
    assert list(map(last_values().get, flags)) == ["8192", "64", "16", "64"]
    own = last_values("engine.arguments=[--max-model-len=9000, --max-loras=128]")
    assert list(map(own.get, flags)) == ["9000", "64", "128", None]
    with pytest.raises(UserError, match="model_revision: "):
        last_values("model_revision=v2")

"""The built-in engine beside llama.cpp: 4 prompts, 8 samples of each, and 128 tokens in each."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.common import MODEL, arithmetic_config
from benchmarks.speed import llama_peer
from benchmarks.speed.results import Result
from groupmesh import rpc
from groupmesh.config import Config, load_config
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.local.preflight import pin_model
from groupmesh.models.files import locate_model
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner

SAMPLES, TOKENS, PROMPT = 32, 128, 40
_STARTS = itertools.count(1000, 100)  # So that no prompt is cached.


async def _seconds(address: str, policy: PolicyVersion, samples: int, tokens: int) -> float:
    start, sampling = next(_STARTS), {"temperature": 1, "top_p": 1, "max_tokens": tokens}
    requests = [
        GenerateRequest(
            token_ids=range(start + n // 8, start + n // 8 + PROMPT),
            sampling=sampling,
            policy=policy,
            seed=n,
        )
        for n in range(samples)
    ]
    async with rpc.connect(address) as channel:
        stub, started = GenerationServiceStub(channel), time.monotonic()
        replies = await rpc.gather(rpc.collect(stub.Generate, request) for request in requests)
    assert sum(len(reply.token_ids) for (reply,) in replies) == samples * tokens
    return time.monotonic() - started


def _rates(config: Config, adapter: PolicyVersion) -> list[float]:
    """Tokens a second without and with the adapter."""
    with scratch_folder() as scratch, Mesh(scratch, scratch / "logs", queues=False) as mesh:
        mesh.start_engines(config)
        mesh.wait_for("engine", "gateway")

        def seconds(policy: PolicyVersion, samples: int, tokens: int) -> float:
            return mesh.supervisor.watch(_seconds(mesh.address["gateway"], policy, samples, tokens))

        seconds(PolicyVersion(), SAMPLES, 4)
        plain = seconds(PolicyVersion(), SAMPLES, TOKENS)
        seconds(adapter, 1, 1)
        adapted = seconds(adapter, SAMPLES, TOKENS)
    return [SAMPLES * TOKENS / taken for taken in (plain, adapted)]


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    def config(*overrides: str) -> Config:
        loaded = load_config(
            arithmetic_config(folder, None), ["rollout.response_length=128", *overrides]
        )
        pin_model(loaded)
        return loaded

    learner = Learner(config("engine.kind=builtin"), Ranks(torch.device("cpu")))
    for name, parameter in learner.policy.parameters.items():
        if "lora_B" in name:
            parameter.data.normal_(std=0.002)
    adapter = learner.publish(folder / "adapter", PolicyVersion())
    del learner
    ours = _rates(config("engine.kind=builtin"), adapter)
    llama_peer.write_gguf(locate_model(MODEL), weights := folder / "model.gguf")
    peer = llama_peer.tokens_a_second(arguments.llama, weights, SAMPLES, PROMPT, TOKENS)
    figures = (
        f"{ours[0]:.0f} tokens a second, and llama.cpp {peer:.0f}. With an adapter {ours[1]:.0f}"
    )
    yield Result("The built-in engine", figures, ours[0] / peer, 1)

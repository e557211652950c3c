"""Trains the arithmetic task through vLLM, with LoRA and with all weights, and counts cache hits
on two real engines behind a gateway."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.common import GROUPMESH, add_data_argument, arithmetic_config, measure
from groupmesh import rpc
from groupmesh.config import load_config
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.runs.records import read_record
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub

MAX_GAP = 0.05
VARIANTS = {"LoRA": [], "all weights": ["trainer.lora=null", "trainer.learning_rate=2e-5"]}


async def cached_share(address: str, start: int, routed: bool) -> float:
    """Two groups of four samples with three turns each, on prompts of 256 tokens."""
    counts = [0, 0]

    async def episode(stub: GenerationServiceStub, group: int, sample: int) -> None:
        request = GenerateRequest(token_ids=range(start + group, start + group + 256), seed=sample)
        request.sampling.temperature, request.sampling.top_p, request.sampling.max_tokens = (
            1,
            1,
            8 + sample,
        )
        if routed:
            request.session, request.group, request.group_size = f"{group}/{sample}", str(group), 4
        for _ in range(3):
            (response,) = await rpc.collect(stub.Generate, request)
            counts[0] += response.cached_tokens
            counts[1] += len(request.token_ids)
            request.token_ids.extend([*response.token_ids, *range(100, 140)])

    async with rpc.connect(address) as channel:
        await rpc.gather(episode(GenerationServiceStub(channel), n // 4, n) for n in range(8))
    return counts[0] / counts[1]


def cache_hits(config: Path, engine: list[str]) -> tuple[float, float]:
    with scratch_folder() as scratch, Mesh(scratch, scratch / "logs", queues=False) as mesh:
        mesh.start_engines(load_config(config, [*engine, "engine.replicas=2"]))
        mesh.wait_for("engine-0", "engine-1", "gateway")
        address = mesh.address["gateway"]
        mesh.supervisor.watch(cached_share(address, 500, routed=False))  # Until both are in use.
        routed = mesh.supervisor.watch(cached_share(address, 1000, routed=True))
        return routed, mesh.supervisor.watch(cached_share(address, 2000, routed=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the program")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--only", choices=VARIANTS, help="train just this way")
    add_data_argument(parser)
    arguments = parser.parse_args()
    engine, passed = ["engine.kind=vllm", f"engine.command={arguments.vllm.absolute()}"], True
    with scratch_folder() as folder:
        config = arithmetic_config(folder, arguments.data)
        for name in [arguments.only] if arguments.only else VARIANTS:
            overrides = VARIANTS[name]
            run = [
                str(config),
                *engine,
                *overrides,
                f"output_dir={name}",
                f"trainer.steps={arguments.steps}",
            ]
            measure([*GROUPMESH, "train", *run], folder / "log")
            steps = list(read_record(folder / name / "metrics.jsonl"))
            first, last = (
                fmean(step["reward_mean"] for step in part) for part in (steps[:5], steps[-5:])
            )
            gap, seconds = (
                fmean(step[key] for step in steps[1:]) for key in ("logprob_gap", "seconds")
            )
            print(
                f"{name}: reward {first:.3f} in the first five steps and {last:.3f} in the last, ",
                end="",
            )
            print(f"logprob_gap {gap:.2g}, {seconds:.1f} s a step", flush=True)
            passed &= last > first and gap < MAX_GAP
        routed, scattered = cache_hits(config, engine)
    print(
        f"context tokens found cached on two engines: {routed:.0%}, and {scattered:.0%} without "
        "sessions"
    )
    sys.exit(not passed or routed <= scattered)


if __name__ == "__main__":
    main()

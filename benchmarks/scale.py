"""`make check-scale`: each rank's memory, plans for large models, and a large batch in Redis."""

import argparse
import asyncio
import multiprocessing
import os
import tempfile
from pathlib import Path

import psutil
import torch
from torch import distributed
from transformers import AutoConfig

from groupmesh.config.parallelism import Layout
from groupmesh.memory.estimate import Prompts
from groupmesh.memory.machine import Machine
from groupmesh.memory.plan import Planner
from groupmesh.memory.shape import shape_of
from groupmesh.models.loading import empty_model
from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.runs.export import export
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.distributed.parts import local_part
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.distributed.sharding import Grid, Scope
from groupmesh_trainer.loop.learner import Learner
from tests.support.builders import make_config, random_groups
from tests.support.gradients import lead

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 64, "head_dim": 128, "dtype": "bfloat16"}
# The sizes that their makers publish.
SIZES = {
    "Qwen3-32B": (
        "qwen3",
        {
            "hidden_size": 5120,
            "intermediate_size": 25600,
            "num_hidden_layers": 64,
            "num_key_value_heads": 8,
        },
    ),
    "Qwen3-235B-A22B": (
        "qwen3_moe",
        {
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 94,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1536,
        },
    ),
}
# A model, the nodes of eight GPUs, the trainer's keys and each engine's GPUs.
RECIPES = [
    ("Qwen3-32B", 1, {"shard": True}, 2),
    ("Qwen3-32B", 1, {"lora": None, "tensor_parallel": 2}, 2),
    ("Qwen3-32B", 8, {"lora": None, "tensor_parallel": 2, "shard_size": 32}, 2),
    ("Qwen3-235B-A22B", 1, {"tensor_parallel": 4, "expert_parallel": 8}, 8),
    ("Qwen3-235B-A22B", 8, {"lora": None, "tensor_parallel": 4, "expert_parallel": 64}, 8),
]


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _measured(work, *arguments) -> int:
    """Returns the peak of resident memory, mapped files included, above that of the imports."""
    import peft  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    before = psutil.Process().memory_info().rss
    work(*arguments)
    return _peak() - before


def _train(folder: Path, rank: int, count: int) -> None:
    """Loads, trains, publishes, saves, restores and trains again."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ranks = Ranks(torch.device("cpu"), rank, count)
    ranks.join(distributed.FileStore(str(folder / "meeting")))
    config = make_config(MODEL, trainer={"lora": None, "shard": count > 1, "processes": count})
    learner, run = Learner(config, ranks), RunDirectory(folder)

    def work() -> None:
        run.write(RunDescription(config, ""))
        run.checkpoints.mkdir()
        learner.learn(random_groups())
        learner.publish(run.weights / "1-aa", PolicyVersion(step=1))
        learner.save(run.checkpoints / "1-aa", PolicyVersion(step=1))
        learner.saver.wait()
        learner.restore(latest_checkpoint(run.checkpoints))
        learner.learn(random_groups(seed=1))

    lead(learner, work)


def _in_processes(jobs: list[tuple]) -> list:
    with multiprocessing.get_context("spawn").Pool(len(jobs)) as pool:
        return pool.starmap(*jobs[0][:1], [job[1:] for job in jobs], chunksize=1)


def memory() -> tuple[list[str], bool]:
    peaks = {}
    for count in (1, 4):
        with tempfile.TemporaryDirectory() as scratch:
            jobs = [(_measured, _train, Path(scratch), rank, count) for rank in range(count)]
            peaks[count] = _in_processes(jobs)
            (exported,) = _in_processes([(_measured, export, scratch, Path(scratch, "model"))])
    shares = [peak / peaks[1][0] for peak in peaks[4]]
    return [
        f"SmolLM2-360M in full, float32: one rank's peak is {peaks[1][0] / 1e9:.2f} GB",
        f"  each of four: {', '.join(f'{share:.0%}' for share in shares)} (target: under 40%)",
        f"  export: {exported / 1e9:.2f} GB, for 1.45 GB of weights",
    ], max(shares) < 0.4


def _plan(name: str, nodes: int, keys: dict, engine_gpus: int) -> str:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with tempfile.TemporaryDirectory() as scratch:
        AutoConfig.for_model(SIZES[name][0], **_QWEN3, **SIZES[name][1]).save_pretrained(scratch)
        trainer = {"processes": 8, "max_nodes": nodes, "gradient_checkpointing": True} | keys
        rollout = {"prompt_length": 1024, "response_length": 8192, "prompts_per_step": 64}
        engine = {"tensor_parallel": engine_gpus, "replicas": 8 // engine_gpus, "share_gpu": True}
        config = make_config(
            scratch, dtype="bfloat16", trainer=trainer, rollout=rollout, engine=engine
        )
        layout = Layout.of(config.trainer, 8 * nodes)
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8 * nodes)
        model = empty_model(Path(scratch), torch.bfloat16)
        Grid(layout, "cpu").distribute(model, Scope(), torch.bfloat16, multimodal=False)
        own = sum(local_part(parameter).numel() for parameter in model.parameters())
        machine = Machine(8 * nodes, "", int(80e9), has_bfloat16=True)
        planner = Planner(shape_of(Path(scratch)), machine, Prompts(1024, 1024))
        estimate = planner.estimate(planner.varied(config, []))
    whole, what = planner.shape.parameters, "LoRA" if config.trainer.lora else "all weights"
    assert abs(own * layout.shards * layout.tensor / whole - 1) < 0.03, (own, whole)
    return (
        f"{name}, {what}, {8 * nodes} ranks ({layout}): a rank holds {own / 1e9:.2f} of "
        f"{whole / 1e9:.1f} billion parameters, and needs about {estimate.trainer / 1e9:.0f} GB. "
        f"An engine on {engine_gpus} GPUs needs {estimate.engine / 1e9:.0f} GB of each"
    )


def plans() -> tuple[list[str], bool]:
    return [line for recipe in RECIPES for line in _in_processes([(_plan, *recipe)])], True


def batch() -> tuple[list[str], bool]:
    from benchmarks.large_batch import measure

    return asyncio.run(measure())


def main() -> None:
    parts = {part.__name__: part for part in (plans, batch, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}. Default: all")
    results = [parts[name]() for name in parser.parse_args().parts or parts]
    print("\n".join(line for lines, _ in results for line in lines))
    raise SystemExit(not all(is_met for _, is_met in results))


if __name__ == "__main__":
    main()

"""`groupmesh train` through the whole mesh, on a task that a small random model learns."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.common import GROUPMESH
from benchmarks.gpu.bench import MOST_GAP, NO_VLLM, Batch, Bench
from benchmarks.gpu.logs import check_fast_paths
from groupmesh.models.parallelism import can_split
from groupmesh.process import hardware
from groupmesh.runs.records import read_record

_STEPS, _KILLED_AFTER, _CHECKPOINT_EVERY, _LEAST_RISE = 16, 7, 2, 0.2
_BATCH = Batch(prompts=4, samples=8, prompt_tokens=12, response_tokens=16)
_REWARD = f"""
import time
from pathlib import Path

HERE = Path(__file__).parent

def steps():
    metrics = HERE / "run/metrics.jsonl"
    return metrics.read_text().count("\\n") if metrics.exists() else 0

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    # A GPU could finish the run before the rank is killed, so the run waits for that here.
    while not (HERE / "killed").exists() and steps() >= {_KILLED_AFTER}:
        time.sleep(0.05)
    return sum("a" <= letter <= "z" for letter in solution_str) / {4 * _BATCH.response_tokens}
"""


@dataclass(frozen=True)
class _Case:
    name: str
    lora: bool
    shard: bool
    share_gpu: bool
    engine: str = "builtin"
    tensor_parallel: int = 1


_CASES = (
    _Case("LoRA", lora=True, shard=False, share_gpu=False),
    _Case("LoRA, sharded", lora=True, shard=True, share_gpu=True),
    _Case("All weights", lora=False, shard=False, share_gpu=True),
    _Case("All weights, sharded", lora=False, shard=True, share_gpu=False),
)
_SPLIT = _Case("Tensor parallel", lora=False, shard=True, share_gpu=False, tensor_parallel=2)
_VLLM_CASES = (
    _Case("LoRA", lora=True, shard=False, share_gpu=True, engine="vllm"),
    _Case("All weights, sharded", lora=False, shard=True, share_gpu=True, engine="vllm"),
)


def check_training(bench: Bench) -> None:
    """Runs the cases side by side where there are cores for it, as they mostly wait for imports."""
    model = bench.model("learner")
    with ThreadPoolExecutor(max(hardware.cores() // 4, 1)) as threads:
        for case in _CASES:
            threads.submit(_check_case, bench, model, case)
        if can_split() and (bench.rehearsal or len(hardware.gpu_ids()) > 1):
            threads.submit(_check_case, bench, bench.model("split-learner"), _SPLIT)
        else:
            bench.report.skip(_SPLIT.name, "it needs two GPUs and a later transformers")


def check_vllm(bench: Bench) -> None:
    """Runs the cases in turn, because vLLM sizes its cache by what is free as it starts."""
    if not bench.vllm:
        return bench.report.skip("Training through vLLM", NO_VLLM)
    for case in _VLLM_CASES:
        _check_case(bench, bench.model("learner"), case)


def _check_case(bench: Bench, model: Path, case: _Case) -> None:
    with bench.report.attempt(case.name):
        ranks = 2 if case.shard and len(hardware.gpu_ids()) > 1 else case.tensor_parallel
        trainer = {"steps": _STEPS, "checkpoint_every": _CHECKPOINT_EVERY, "processes": ranks}
        trainer |= {"shard": case.shard, "lora": {} if case.lora else None}
        trainer["tensor_parallel"] = case.tensor_parallel
        trainer["learning_rate"] = 5e-3 if case.lora else 2e-3
        engine = bench.engine(case.engine) | {"share_gpu": case.share_gpu, "probe": True}
        engine |= {"cache_mb": 256} if case.engine == "builtin" else {}
        config = bench.task(case.name, model, _BATCH, _REWARD, trainer=trainer, engine=engine)
        _train_and_kill_a_rank(config)
        _judge(bench, case, config.with_name("run"))


def _train_and_kill_a_rank(config: Path) -> None:
    log, metrics = config.with_name("train.log"), config.parent / "run/metrics.jsonl"
    with log.open("w") as file:
        process = psutil.Popen([*GROUPMESH, "train", str(config)], stdout=file, stderr=file)
    try:
        while process.poll() is None and len(list(read_record(metrics))) < _KILLED_AFTER:
            time.sleep(0.1)
        if process.poll() is None:
            _a_rank_of(process).kill()
            config.with_name("killed").touch()
        if process.wait():
            raise subprocess.SubprocessError(log.read_text(errors="replace")[-3000:])
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _a_rank_of(train: psutil.Process) -> psutil.Process:
    for process in train.children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[2:4] == ["-m", "groupmesh_trainer.rank"]:
                return process
    raise LookupError("the run has no rank to kill")


def _judge(bench: Bench, case: _Case, run: Path) -> None:
    lines = list(read_record(run / "metrics.jsonl"))
    rewards = [line["reward_mean"] for line in lines]
    first, last = fmean(rewards[:2]), fmean(rewards[-2:])
    gap = max(line["logprob_gap"] for line in lines)
    slots = [(line["slot"], line["step"]) for line in read_record(run / "ledger.jsonl")]
    expected = [(slot, slot // _BATCH.prompts + 1) for slot in range(_STEPS * _BATCH.prompts)]
    resumptions = (run / "logs/trainer.log").read_text(errors="replace").count("resuming from")
    findings = {
        f"reward {first:.2f} to {last:.2f}": last - first >= _LEAST_RISE,
        f"logprob_gap at most {gap:.3f}": gap <= MOST_GAP,
        f"{len(slots)} slots in the ledger": slots == expected,
        f"{sum(line['skipped_updates'] for line in lines)} updates skipped": not any(
            line["skipped_updates"] for line in lines
        ),
        f"{resumptions} resumption for 1 kill": resumptions == 1,
    }
    figures = ", ".join(text if held else f"{text} (WRONG)" for text, held in findings.items())
    setting = f"{lines[-1]['ranks']} rank(s){', taking turns' if case.share_gpu else ''}"
    bench.report.check(case.name, all(findings.values()), f"{setting}: {figures}")
    services = ("engine", "trainer") if case.engine == "builtin" else ("trainer",)
    check_fast_paths(bench.report, case.name, run / "logs", *services)

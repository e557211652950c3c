"""Supervised training, distillation, PPO, score centering and a schema, through `train`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.common import GROUPMESH, measure
from benchmarks.gpu.bench import Batch, Bench
from groupmesh.process import hardware
from groupmesh.runs.records import read_record

_BATCH = Batch(prompts=4, samples=8, prompt_tokens=12, response_tokens=16)
_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return sum("a" <= letter <= "z" for letter in solution_str) / 64
"""
_AGENT = """
from groupmesh.agents import AgentLoop, register

@register("bound")
class Bound(AgentLoop):
    async def run(self, episode):
        await episode.chat(schema={"type": "string", "pattern": "^[a-z0-9A-Z]{12}$"})
"""


def check_methods(bench: Bench) -> None:
    """The teacher is the same model under another name, and the student begins apart from it."""
    model = bench.model("learner")

    def train(name: str, key: str, direction: int, *overrides: str, **sections: dict) -> Path:
        trainer = {"steps": 16, "learning_rate": 5e-3}
        engine = bench.engine("builtin") | {"cache_mb": 256, "share_gpu": True}
        config = bench.task(name, model, _BATCH, _REWARD, trainer=trainer, engine=engine)
        rows = json.dumps({"prompt": "Say it", "completion": "the same words"})
        config.with_name("rows.jsonl").write_text(f"{rows}\n")
        config.with_name("agent.py").write_text(_AGENT)
        overrides += tuple(f"{section}={json.dumps(keys)}" for section, keys in sections.items())
        with bench.report.attempt(name):
            measure([*GROUPMESH, "train", str(config), *overrides], config.with_name("train.log"))
            values = [line[key] for line in read_record(config.parent / "run/metrics.jsonl")]
            first, last = fmean(values[:3]), fmean(values[-3:])
            is_right = direction * (last - first) > 0.1 * abs(first)
            bench.report.check(name, is_right, f"{key} {first:.3f} to {last:.3f}")
        return config.with_name("run")

    def warm_start_and_distil() -> None:
        warm = train("Supervised", "loss", -1, "data.train=rows.jsonl", algorithm={"preset": "sft"})
        (alias := warm.with_name("teacher")).symlink_to(model)
        teacher = {"model": str(alias), "add_reward": False}
        given = f"start_from={warm}", "data.train=rows.jsonl"
        train("Distillation", "teacher_kl", -1, *given, teacher=teacher)

    def constrain() -> None:
        run = train("Schema", "reward_mean", 1, "rollout.agents=agent.py", "rollout.agent=bound")
        with bench.report.attempt("Schema's masks"):
            gap = max(line["logprob_gap"] for line in read_record(run / "metrics.jsonl"))
            bench.report.check("Schema's masks", gap < 0.05, f"logprob_gap {gap:.5f}")

    centering = {"score_centering": {}}
    with ThreadPoolExecutor(max(hardware.cores() // 4, 1)) as threads:
        jobs = [
            threads.submit(warm_start_and_distil),
            threads.submit(constrain),
            threads.submit(train, "PPO", "reward_mean", 1, algorithm={"preset": "ppo"}),
            threads.submit(
                train, "Centering", "reward_mean", 1, "rollout.top_k=200", algorithm=centering
            ),
        ]
    for job in jobs:
        job.result()

"""Two adapters of different ranks on the shared trainer, through `groupmesh up`."""

from statistics import fmean

from benchmarks.common import shared_mesh
from benchmarks.gpu.bench import MOST_GAP, Batch, Bench
from groupmesh.runs.records import read_record

_BATCH = Batch(prompts=4, samples=8, prompt_tokens=12, response_tokens=16)
_RANKS, _LEAST_RISE = (16, 32), 0.2
_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return sum("a" <= letter <= "z" for letter in solution_str) / 64
"""
# One episode waits for so long that its run's adapter leaves the device, and has to come back.
_AGENT = """
import asyncio, itertools
from groupmesh.agents import AgentLoop, register

episodes = itertools.count()

@register("pauses")
class Pauses(AgentLoop):
    async def run(self, episode):
        await asyncio.sleep(30 * (next(episodes) == 100))
        await episode.chat()
"""


def check_shared_trainer(bench: Bench) -> None:
    model, trainer = bench.model("learner"), {"steps": 16, "learning_rate": 5e-3}
    config = bench.task("task", model, _BATCH, _REWARD, trainer=trainer)
    config.with_name("agent.py").write_text(_AGENT)
    agent = "rollout.agents=agent.py", "rollout.agent=pauses"
    settings = f"model={model}", "dtype=bfloat16", "engine.kind=builtin", "engine.cache_mb=256"
    with shared_mesh(folder := bench.folder / "mesh", *settings) as (client, _):
        for rank in _RANKS:
            client.submit(config, [*agent, f"trainer.lora.rank={rank}"], f"rank-{rank}")
        for name in (f"rank-{rank}" for rank in _RANKS):
            with bench.report.attempt(name):
                *_, run = client.watch(name)
                if run.error:
                    raise RuntimeError(run.error)
                client.download(name, bench.folder / name)
                lines = list(read_record(bench.folder / name / "metrics.jsonl"))
                rewards = [line["reward_mean"] for line in lines]
                first, last = fmean(rewards[:2]), fmean(rewards[-2:])
                gap = max(line["logprob_gap"] for line in lines)
                figures = f"reward {first:.2f} to {last:.2f}, logprob_gap at most {gap:.3f}"
                bench.report.check(name, last - first >= _LEAST_RISE and gap <= MOST_GAP, figures)
        ranks = (folder / "logs/default.trainer.log").read_text(errors="replace").count("rank 0 of")
        bench.report.check("Shared", not ranks, f"{ranks} runs got a trainer of their own")

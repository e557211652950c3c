"""A curriculum beside uniform sampling, on trivial, learnable and impossible rows in thirds."""

import json
from pathlib import Path

from benchmarks.skills.parts import Findings
from benchmarks.skills.runs import Task
from groupmesh.demo.words import reversals, word_lists

TARGET = 0.8
_REWARD = """
from groupmesh.demo.words import score

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if data_source == "trivial":
        return float(any(letter.isalpha() for letter in solution_str))
    if data_source == "impossible":
        return float(ground_truth in solution_str)
    return score(data_source, solution_str, ground_truth)
"""


def compare(folder: Path, model: str, seeds: range) -> Findings:
    rollout = {"prompts_per_step": 4, "group_size": 8, "response_length": 24}
    task = Task(folder, model, reversals(1024), reward="reward.py", rollout=rollout)
    (folder / "reward.py").write_text(_REWARD)
    count = len((folder / "train.jsonl").read_text().splitlines())
    for name, question in (
        ("trivial", "Say something about"),
        ("impossible", "What is the code of"),
    ):
        rows = (
            {"prompt": f"{question} {', '.join(words)}", "answer": f"{n * 7919 % 10**6:06}x"}
            for n, words in enumerate(word_lists(count, 3))
        )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = {"trivial": "trivial", "learnable": "train", "impossible": "impossible"}
    sources = json.dumps([{"path": f"{file}.jsonl", "name": name} for name, file in files.items()])
    findings = []
    for seed in seeds:
        common = (
            f"data.train={sources}",
            f"seed={seed}",
            "eval.before_training=false",
            "eval.every=3",
        )
        chosen = _tokens_to_target(task, f"curriculum {seed}", *common, "data.curriculum=true")
        uniform = _tokens_to_target(task, f"uniform {seed}", *common)
        text = f"seed {seed}: tokens until {TARGET:.0%}: uniform {uniform}, curriculum {chosen}"
        findings.append((text, bool(uniform and chosen and chosen <= uniform / 2)))
    return findings


def _tokens_to_target(task: Task, name: str, *overrides: str) -> int | None:
    """Extends the run until it gets there."""
    for steps in range(12, 61, 6):
        run = task.train(name, *overrides, f"trainer.steps={steps}")
        if tokens := run.tokens_to_reach(TARGET):
            return tokens
    return None

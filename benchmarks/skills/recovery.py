"""examples/plan_execute: what training teaches it, and what its history is worth."""

import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.common import GROUPMESH, measure
from benchmarks.skills.parts import Findings
from groupmesh.runs.records import read_record

_EXAMPLE = Path(__file__).parents[2] / "examples/plan_execute"


def compare(folder: Path, model: str, seeds: range) -> Findings:
    shutil.copytree(_EXAMPLE, folder, ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    config, findings = str(folder / "config.yaml"), []

    def run(name: str, *arguments: str) -> None:
        command = [*GROUPMESH, *arguments, f"model={model}"]
        print(f"{name}: {measure(command, folder / f'{name}.log').seconds:.0f} s", flush=True)

    def evaluate(name: str, output: str, *overrides: str) -> float:
        """Returns the share of all held-out tasks that end completed, with the right answer."""
        record = folder / output / "post_task_evaluations.jsonl"
        record.unlink(missing_ok=True)
        run(name, "eval", config, f"output_dir={output}", *overrides)
        lines, by_fault = list(read_record(record, None)), defaultdict(list)
        rows = {row["id"]: row for row in read_record(folder / "runs/0/dataset/eval.jsonl", None)}
        for line in lines:
            row = rows[line["prompt_id"]]
            is_solved = line["outcome"] == "completed" and line["answer"] == str(
                row["ground_truth"]
            )
            by_fault[row["data_source"]].append((is_solved, line["outcome"] == "stopped"))
        solved = sum(s for tasks in by_fault.values() for s, _ in tasks) / len(lines)
        each = ", ".join(
            f"{k} {sum(s for s, _ in v)}/{len(v)}" for k, v in sorted(by_fault.items())
        )
        means = ", ".join(
            f"{fmean(line[key] for line in lines):.2f} {key}"
            for key in ("model_calls", "prompt_tokens", "sampled_tokens", "cut_off_replies")
        )
        given_up = sum(stopped for _, stopped in by_fault["hopeless"])
        text = f"{name}: {solved:.1%} ({each}, and {given_up} of those given up), {means}"
        print(text, flush=True)
        findings.append((text, True))
        return solved

    for seed in seeds:
        warm, trained = f"runs/warm-{seed}", f"runs/{seed}"
        run(
            "warm start",
            "train",
            str(folder / "warm-start.yaml"),
            f"seed={seed}",
            f"output_dir={warm}",
        )
        given = f"seed={seed}", f"start_from={warm}", f"output_dir={trained}", "eval.every=null"
        run("RL", "train", config, *given)
        before = evaluate("untrained", "runs/untrained")
        evaluate("after the warm start", warm)
        after = evaluate("after RL", trained)
        for history in ("always", "never"):
            evaluate(f"history {history}", trained, f"plan_execute.history={history}")
        text = f"seed {seed}: completion goes from {before:.1%} to {after:.1%}"
        findings.append((text, after > 0.6 and after - before >= 0.25))
    return findings

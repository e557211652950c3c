"""The arithmetic task beside TRL: a step's time, where it goes, and the time to 35% accuracy."""

import math
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.common import arithmetic_config
from benchmarks.speed import runs
from benchmarks.speed.plot import plot_accuracy
from benchmarks.speed.results import Result, mean
from groupmesh.config import load_config
from groupmesh.formats.policies import seal_policy
from groupmesh.local.mesh import Mesh
from groupmesh.local.preflight import pin_model
from groupmesh.process.hardware import cpu_has_bfloat16
from groupmesh.runs.copying import copy_rows
from groupmesh.runs.evaluation import Evaluator
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion

GOAL, TIMED_STEPS = 0.35, 10
# Every step is evaluated until one reaches the goal, and then only these.
EVALUATED = (4, 10, 20, 40, 80)
Curve = list[tuple[float, float]]


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    config, steps = arithmetic_config(folder, arguments.data), f"trainer.steps={arguments.steps}"
    ours = runs.ours(config, "ours", steps)
    peer = runs.trl(config, "trl", arguments.trl, steps)
    yield compare_steps(ours, peer, "bfloat16" if cpu_has_bfloat16() else "float32")

    step = mean(first := ours.steps[:TIMED_STEPS], "seconds")
    parts = {
        name: mean(first, f"{name}_seconds")
        for name in ("sampling", "update", "scoring", "publish")
    }
    parts["queues"] = step - sum(parts.values())
    # The engine takes up the last step's weights while the first requests wait.
    loads = re.findall(r"loaded \S+ in ([\d.]+) s", (ours.folder / "logs/engine.log").read_text())
    parts["loading"] = fmean(map(float, loads[:TIMED_STEPS]))
    parts["sampling"] -= parts["loading"]
    figures = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in parts.items())
    share = 100 * (step - parts["sampling"] - parts["update"]) / step
    yield Result("Hand-over", figures, share, 5, "%", at_most=True)

    began = ours.ends[0] - first[0]["seconds"]
    figures = f"It ended at {ours.ends[0]:.1f} s, and TRL's at {peer.ends[0]:.1f} s"
    yield Result("To the first step", figures, began, 8, " s", at_most=True)

    curves = _curves(config, ours, peer)
    plot_accuracy(curves, GOAL, arguments.plot)
    reached = {name: _reached(curve) for name, curve in curves.items()}
    figures = "; ".join(
        f"{name} " + ", ".join(f"{accuracy:.1%} at {at:.0f} s" for at, accuracy in curve)
        for name, curve in curves.items()
    )
    # If TRL never got there, it would have taken at least as long as it ran.
    yield Result(
        f"To {GOAL:.0%}", figures, min(reached["TRL"], peer.ends[-1]) / reached["groupmesh"], 6
    )


def compare_steps(ours: runs.Run, peer: runs.Run, dtype: str) -> Result:
    first, theirs = ours.steps[:TIMED_STEPS], peer.steps[:TIMED_STEPS]
    figures = "; ".join(
        f"{name} {mean(part, 'seconds'):.2f} s, {mean(part, 'sampled_tokens'):.0f} tokens sampled, "
        f"{mean(part, 'trained_tokens'):.0f} trained, {run.peak_gb:.2f} GB"
        for name, part, run in (("groupmesh", first, ours), ("TRL", theirs, peer))
    )
    ratio = mean(theirs, "seconds") / mean(first, "seconds")
    return Result(f"An arithmetic step in {dtype}", figures, ratio, 8 if dtype == "float32" else 12)


def _reached(curve: Curve) -> float:
    return next((at for at, accuracy in curve if accuracy >= GOAL), math.inf)


def _curves(path: Path, ours: runs.Run, peer: runs.Run) -> dict[str, Curve]:
    """Both are evaluated afterwards, by the same engine, so that neither pays for it."""
    config, rows = load_config(path, []), path.with_name("held-out.jsonl")
    copy_rows(config.data.eval, config, rows)
    pin_model(config)
    with Mesh(path.parent, path.with_name("logs"), queues=False) as mesh:
        mesh.start_reward(config)
        mesh.start_agents(config)
        mesh.start_engines(config)
        workers = mesh.address["agent_loop"], mesh.address["reward"]
        evaluator = Evaluator(config, rows, *workers, path.with_name("evaluations"))

        def accuracy(policy: PolicyVersion) -> float:
            return mesh.supervisor.watch(evaluator.evaluate(policy))["accuracy"]

        def curve(run: runs.Run) -> Curve:
            kind, points = PolicyVersion(kind=WEIGHTS_KIND_LORA), []
            for step, end in enumerate(run.ends, 1):
                if step in EVALUATED or _reached(points) == math.inf:
                    points.append(
                        (end, accuracy(seal_policy(run.folder / f"adapters/{step}", kind)))
                    )
            return points

        start = (0.0, accuracy(PolicyVersion()))
        return {"groupmesh": [start, *curve(ours)], "TRL": [start, *curve(peer)]}

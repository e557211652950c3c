"""Chooses a run's curves, and the points of each that the page draws."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from groupmesh.config import Config
from groupmesh.runs.history import Metrics
from groupmesh.runs.records import OF_SOURCE, Line

# Up to this many steps are all drawn. Of more, each bucket's lowest and highest are.
_EVERY_STEP, _BUCKETS = 2500, 400
_AT_FIRST = 12
_TITLES = {
    "reward_mean": "Reward",
    "accuracy": "Held-out accuracy",
    "value_loss": "Value loss",
    "tool_calls_valid_share": "Valid tool calls",
    "length_mean": "Response length",
    "cut_off_share": "Cut off",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "logprob_gap": "Logprob gap",
    "seconds": "Seconds for a step",
}
_SUPERVISED = {
    "loss": "Loss",
    "accuracy": "Held-out accuracy",
    "trained_tokens": "Trained tokens",
    "length_mean": "Tokens of a target",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "seconds": "Seconds for a step",
}
Curve = dict[str, Any]


def sections(
    config: Config, metrics: Metrics, results: Sequence[Line], steps: range, whole: str
) -> Iterator[dict[str, Any]]:
    """Yields the curves by section. Of all but the `whole` one, only the first few are sent."""
    titles = {"teacher_kl": "KL from the teacher"} | _TITLES
    if config.algorithm.is_supervised:
        titles = _SUPERVISED
    names = metrics.names
    shown = {key: title for key, title in titles.items() if key in names or key == "accuracy"}
    if not config.uses_reward:
        shown.pop("reward_mean", None)
    terms = [name for name in names if name.startswith("reward/")]
    key, title = next(iter(shown.items()))
    of_sources = sorted(n for n in names if n.startswith(OF_SOURCE) and n.endswith(f"/{key}"))
    sets = sorted({name for line in results for name in line.get("by_data_source", ())})
    if key == "teacher_kl" and not of_sources:
        of_sources = [n for n in names if n.startswith(OF_SOURCE) and n.endswith("/reward_mean")]
        key, title = "reward_mean", "Reward"

    def main(name: str) -> Curve:
        return _accuracy(results, steps) if name == "accuracy" else _metric(metrics, name, steps)

    yield {
        "name": "",
        "more": 0,
        "curves": {title: curve for name, title in shown.items() if (curve := main(name))},
    }
    parts = {
        "Reward terms": {
            f"Reward: {n.removeprefix('reward/')}": n
            for n in terms[: 0 if len(terms) < 2 else None]
        },
        "Sources": {f"{title} on {n[len(OF_SOURCE) : -len(key) - 1]}": n for n in of_sources},
        "Evaluation sets": {f"Held-out accuracy: {name}": name for name in sets if len(sets) > 1},
    }
    for section, members in parts.items():
        taken = list(members.items())[: None if section == whole else _AT_FIRST]
        curves = {
            title: _accuracy(results, steps, name)
            if section == "Evaluation sets"
            else _metric(metrics, name, steps)
            for title, name in taken
        }
        yield {"name": section, "more": len(members) - len(taken), "curves": curves}


def thinned(values: np.ndarray) -> np.ndarray:
    """Returns the places to draw. Each is a real step, and no spike or gap is lost."""
    if (count := len(values)) <= _EVERY_STEP:
        return np.arange(count)
    size = -(-count // _BUCKETS)
    buckets = np.pad(values, (0, -count % size), mode="edge").reshape(-1, size)
    missing = np.isnan(buckets)
    picks = (
        np.where(missing, np.inf, buckets).argmin(1),
        np.where(missing, -np.inf, buckets).argmax(1),
        np.where(missing.any(1), missing.argmax(1), buckets.argmin(1)),
    )
    places = np.stack(picks) + size * np.arange(len(buckets))
    return np.unique([0, count - 1, *np.minimum(places, count - 1).flat])


def _metric(metrics: Metrics, name: str, wanted: range) -> Curve:
    steps, values = metrics.column(name)
    within = (steps >= wanted.start) & (steps < wanted.stop)
    steps, values = steps[within], values[within]
    places = thinned(values)
    shown = values[places].astype(object)
    shown[np.isnan(values[places])] = None
    return {"steps": steps[places].tolist(), "values": shown.tolist()}


def _accuracy(results: Sequence[Line], wanted: range, name: str | None = None) -> Curve:
    """Points with different `curves` measured different things, and are not joined."""
    parts = [
        (line, part)
        for line in results
        if (part := line.get("by_data_source", {}).get(name) if name else line)
        and "accuracy" in part
    ]
    shown = [(line, part) for line, part in parts if line["step"] in wanted]
    curve = {
        "steps": [line["step"] for line, _ in shown],
        "values": [part["accuracy"] for _, part in shown],
        "curves": [part.get("curve") for _, part in shown],
        "intervals": [part.get("accuracy_interval") for _, part in shown],
        "evaluations": [evaluation_id(line) for line, _ in shown],
        "source": name,
    }
    return curve if parts else {}


def evaluation_id(line: Line) -> str:
    """Returns the name of an evaluation's file of episodes, without its ending."""
    return f"{line['step']}-{line.get('curve', '0')}"

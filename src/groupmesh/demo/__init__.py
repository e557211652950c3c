"""The built-in example: small sums, which the package generates."""

import json
from collections.abc import Sequence
from pathlib import Path

from groupmesh.config import Config, load_config
from groupmesh.seeds import derive_seed

_HELD_OUT = 200


def questions() -> list[dict[str, str]]:
    """In a fixed shuffled order. `a + b` stands for `b + a` too, so that no test sum is trained."""
    sums = [(a, "+", b, a + b) for a in range(2, 60) for b in range(2, min(a, 20) + 1)]
    differences = [(a, "-", b, a - b) for a in range(2, 60) for b in range(1, min(a, 20))]
    products = [(a, "*", b, a * b) for a in range(2, 26) for b in range(2, min(a, 12) + 1)]
    problems = sorted(sums + differences + products, key=lambda problem: derive_seed(*problem))
    return [{"prompt": f"What is {a} {op} {b}?", "answer": str(c)} for a, op, b, c in problems]


def demo_config(data_folder: Path, overrides: Sequence[str]) -> Config:
    """Writes the task's files into `data_folder`."""
    rows, files = questions(), []
    for key, part in (("eval", rows[:_HELD_OUT]), ("train", rows[_HELD_OUT:])):
        path = data_folder / f"{key}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in part))
        files.append(f"data.{key}={path}")
    return load_config(Path(__file__).with_name("config.yaml"), [*files, *overrides], Path.cwd())

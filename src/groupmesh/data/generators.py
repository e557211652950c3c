"""Makes a generator's rows. Each is a function of its seed and the options alone.

They are made in a process of their own with a fixed hash seed, since a task that walks a set of
strings would otherwise give other rows each time.
"""

import base64
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from groupmesh.config.sources import OBSERVATION, REASONING_GYM, SEEDS, Generated
from groupmesh.data.cells import Record
from groupmesh.errors import UserError, describe, suggest
from groupmesh.plugins.loading import import_target, locate

MakeRow = Callable[[int], Any]


def generate(source: Generated) -> list[Record]:
    if source.generator == SEEDS:
        rows = [{"prompt": OBSERVATION, "seed": seed} | source.options for seed in _seeds(source)]
    else:
        rows = _from_a_process(source)
    return [
        (f"{source.name}, seed {seed}", {"id": f"{source.name}-{seed}"} | row)
        for seed, row in zip(_seeds(source), rows, strict=True)
    ]


def _seeds(source: Generated) -> range:
    start = source.start or 0
    return range(start, start + (source.size or 0))


def _from_a_process(source: Generated) -> list[Any]:
    with tempfile.NamedTemporaryFile("r") as output:
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__, output.name],
            input=source.model_dump_json(),
            env=os.environ | {"PYTHONHASHSEED": "0"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode:
            reason = (
                result.stderr.strip().rpartition("\n")[2] or f"it exited with {result.returncode}"
            )
            raise UserError(f"the generator {source.name}: {reason}")
        return list(map(json.loads, output))


def _reasoning_gym(source: Generated) -> MakeRow:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise UserError("it needs `pip install reasoning-gym`") from None
    if (task := source.generator.partition(":")[2]) not in DATASETS:
        raise UserError(f"reasoning-gym has no task {task!r}. {suggest(task, DATASETS)}")
    settings = DATASETS[task][1].__dataclass_fields__.keys() - {"seed", "size"}
    for key in source.options.keys() - settings:
        raise UserError(f"options.{key}: unknown key. {suggest(key, settings)}")
    first = source.start or 0
    dataset = create_dataset(task, seed=first, size=source.size, **source.options)

    def make(seed: int) -> dict[str, Any]:
        entry = dataset[seed - first]
        # Scorers rely on tuples and fractions, which JSON lacks. Only the sandbox unpickles it.
        packed = base64.b64encode(pickle.dumps(entry, protocol=4)).decode()
        scoring = {"task": task, "options": source.options, "entry": packed}
        return {"prompt": entry["question"], "answer": entry["answer"], REASONING_GYM: scoring}

    return make


def _function(source: Generated) -> MakeRow:
    function = import_target(source.generator, None, "function")
    return lambda seed: function(seed, **source.options)


def _write(source: Generated, path: Path) -> None:
    import numpy as np

    make = (_reasoning_gym if source.is_reasoning_gym else _function)(source)
    with path.open("w") as output:
        for seed in _seeds(source):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                if not isinstance(row := make(seed), dict):
                    raise TypeError(f"it returned {row!r:.60}, and not a dict of columns")
                print(json.dumps(row, default=_plain), file=output)
            except Exception as error:
                file = source.generator.rpartition(":")[0]
                raise UserError(f"seed {seed}: {locate(error, file)}") from None


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # As NumPy's numbers and arrays have.
        raise TypeError(f"a row holds a {type(value).__name__}, which is not JSON")
    return value.tolist()


if __name__ == "__main__":
    try:
        _write(Generated.model_validate_json(sys.stdin.read()), Path(sys.argv[1]))
    except Exception as failure:
        sys.exit("\n" + " ".join(describe(failure).split()))

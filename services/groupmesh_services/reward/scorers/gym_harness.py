"""Runs in the sandbox, and scores one answer for each line of its input.

Each answer is scored in a fork, so that what it does to the interpreter ends with it.
"""

import base64
import json
import os
import pickle
import select
import signal
import sys
from functools import lru_cache
from typing import Any

from reasoning_gym import create_dataset


@lru_cache(maxsize=256)
def _dataset(task: str, options: str) -> Any:
    return create_dataset(task, seed=0, size=1, **json.loads(options))


def _verdict(dataset: Any, answer: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Some scorers raise on text that they cannot read. If one pays the row's own answer, that is
    the reply's fault, and an error would spare it the comparison with its group."""
    try:
        return {"score": float(dataset.score_answer(answer, entry))}
    except Exception:
        if entry["answer"] is None or not dataset.score_answer(entry["answer"], entry):
            raise
        return {"score": 0.0, "unreadable": 1}


def _score(item: dict[str, Any]) -> dict[str, Any]:
    dataset = _dataset(item["task"], json.dumps(item["options"]))
    entry = pickle.loads(base64.b64decode(item["entry"]))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            for number in (0, 1):
                os.dup2(2, number)
            try:
                result = _verdict(dataset, item["answer"], entry)
            except Exception as error:
                result = {"raised": repr(error)[:300]}
            os.write(writing, json.dumps(result).encode())
        finally:
            os._exit(0)
    os.close(writing)
    is_ready = select.select([reading], [], [], item["seconds"])[0]
    written = os.read(reading, 4096) if is_ready else b""
    os.close(reading)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return json.loads(written) if written else {"score": 0.0, "unfinished": 1}


def main() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            result = _score(json.loads(line))
        except Exception as error:
            result = {"raised": repr(error)[:300]}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

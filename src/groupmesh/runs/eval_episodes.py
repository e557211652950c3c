"""Stores each evaluation's episodes in `evaluations/STEP-CURVE.jsonl`, a line for each."""

import re
from collections import defaultdict
from pathlib import Path

from groupmesh.errors import UserError
from groupmesh.formats import object_store
from groupmesh.media.marks import shortened
from groupmesh.protocol.narration import word
from groupmesh.protocol.prompts import last_message
from groupmesh.protocol.trajectories import sampled_tokens, tool_uses, valid_share
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episode_rows import as_row
from groupmesh.runs.records import Line, RecordFile, read_record, write_record
from groupmesh.v1.types_pb2 import FinishReason, Prompt, Trajectory

_NAME = re.compile(r"([0-9]+)-([0-9a-f]+)(\.jsonl|-[0-9a-f]*\.partial)")


def episode_line(prompt: Prompt, episode: Trajectory, pass_reward: float) -> Line:
    reward = episode.reward.value if episode.reward.HasField("value") else None
    uses = tool_uses(episode)
    return {
        "prompt_id": prompt.id,
        "data_source": prompt.data_source,
        "prompt": shortened(last_message(prompt)),
        "response": episode.response,
        "transcript": episode.transcript if episode.turns > 1 else None,
        "reward": reward,
        "correct": reward is not None and reward >= pass_reward,
        "error": episode.reward.error or None,
        "stop_reason": word(FinishReason, episode.stop_reason),
        "sampled_tokens": sampled_tokens(episode),
        "tool_calls": len(uses),
        "tool_calls_valid": round(valid_share(uses) * len(uses)) if uses else 0,
        "row": as_row(prompt, episode),
    }


def by_prompt(path: Path) -> dict[str, list[Line]]:
    groups = defaultdict(list)
    for line in read_record(path):
        if "prompt_key" in line:
            groups[line["prompt_key"]].append(line)
    return groups


class Journal:
    """Holds what an evaluation has scored so far, so that it can go on after an interrupt.

    Only an unfinished one is taken up: a scorer may have changed in ways that a curve cannot see.
    """

    def __init__(self, folder: Path, step: int, curve: str, weights: str, samples: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._final = folder / f"{step}-{curve}.jsonl"
        self._partial = folder / f"{step}-{curve}-{weights[:16]}.partial"
        #: The prompts whose episodes were all scored before, by their keys.
        self.done = {
            key: group
            for key, group in by_prompt(self._partial).items()
            if len(group) == samples and not any(line["error"] for line in group)
        }
        write_record(self._partial, (line for group in self.done.values() for line in group))
        self.record = RecordFile(self._partial, step)

    def finish(self, lines: list[Line], budget_bytes: int) -> None:
        """Stores the episodes in order. Past the budget, the oldest evaluations go."""
        if budget_bytes:
            write_record(self._final, lines)
            object_store.push(self._final)
        self._partial.unlink(missing_ok=True)
        used = 0
        for _, _, path in reversed(stored(self._final.parent)):
            used += path.stat().st_size
            if used > budget_bytes > 0 and path != self._final:
                object_store.remove(path)


def stored(folder: Path) -> list[tuple[int, str, Path]]:
    """Returns the step, curve and file of each finished evaluation, the oldest first."""
    found = (match for path in folder.glob("*.jsonl") if (match := _NAME.fullmatch(path.name)))
    files = [(int(match[1]), match[2], folder / match[0]) for match in found]
    return sorted(files, key=lambda file: (file[2].stat().st_mtime_ns, file[0]))


def evaluations_of(directory: RunDirectory, step: int) -> dict[str, Path]:
    """Maps curves to a step's files, the latest last, or refuses a step that has none."""
    files = stored(directory.eval_episodes)
    if not (own := {curve: path for at, curve, path in files if at == step}):
        steps = ", ".join(map(str, sorted({at for at, _, _ in files}))) or "none"
        raise UserError(
            f"{directory.root} has no stored evaluation of step {step}. `groupmesh eval CONFIG "
            f"--step {step}` makes one. Evaluated steps: {steps}"
        )
    return own


def roll_back(folder: Path, last_step: int) -> None:
    for name in {*object_store.children(folder), *(path.name for path in folder.glob("*"))}:
        if (match := _NAME.fullmatch(name)) and int(match[1]) > last_step:
            object_store.remove(folder / name)

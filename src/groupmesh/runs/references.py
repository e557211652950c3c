"""Finds the weights that `RUN`, `RUN@STEP` or `RUN@best` names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from groupmesh.errors import UserError, describe
from groupmesh.formats.object_store import children
from groupmesh.formats.policies import read_policy
from groupmesh.runs.checkpoints import checkpoint_at, checkpoint_steps, latest_checkpoint
from groupmesh.runs.curves import best_step
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.records import read_record
from groupmesh.v1.types_pb2 import PolicyVersion

#: None stands for the latest checkpoint.
Step = int | Literal["best"] | None


@dataclass(frozen=True)
class KeptStep:
    """The weights that a run had at a step."""

    directory: RunDirectory
    step: int
    #: A published policy's folder, or None for the base model.
    weights: Path | None

    @property
    def policy(self) -> PolicyVersion:
        try:
            return read_policy(self.weights) if self.weights else PolicyVersion()
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{self.weights} cannot be read: {describe(error)}") from None


def parse_step(text: str) -> Step:
    if text == "best":
        return "best"
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UserError(f"expected a step's number or `best`, not {text!r:.80}")
    return int(text)


def parse_reference(text: str) -> tuple[Path, Step]:
    """Splits off the step. A folder that is itself called `a@8` is taken as it is."""
    run, at, step = text.rpartition("@")
    if not (run and at) or "/" in step or Path(text).is_dir():
        return Path(text), None
    try:
        return Path(run), parse_step(step)
    except UserError as error:
        if Path(run).is_dir():
            raise UserError(f"{text}: after the @, {error}") from None
        return Path(text), None


def resolve_reference(text: str) -> KeptStep:
    return resolve(*parse_reference(text))


def resolve(run: Path, step: Step) -> KeptStep:
    """Returns the step's weights, once their checkpoint has been checked against its digests.

    Step 0 is the model that the run began with.
    """
    (directory := RunDirectory(run)).read()
    wanted = f"step {step}"
    if step == "best":
        step = best_of(directory)
        wanted = f"its best step, {step}"
    if step == 0:
        return KeptStep(directory, 0, directory.start if children(directory.start) else None)
    if step is None:
        if not (checkpoint := latest_checkpoint(directory.checkpoints)):
            raise UserError(f"{run} has no checkpoint yet")
    elif not (checkpoint := checkpoint_at(directory.checkpoints, step)):
        raise UserError(f"{run} has no whole checkpoint of {wanted}. {_kept(directory, step)}")
    return KeptStep(directory, checkpoint.step, checkpoint.folder / "weights")


def best_of(directory: RunDirectory) -> int:
    if (step := best_step(read_record(directory.evaluations))) is None:
        raise UserError(
            f"{directory.root} has no best step, because it has not been evaluated while it "
            f"trained, which `eval.every` asks for. {_kept(directory)}"
        )
    return step


def _kept(directory: RunDirectory, but: int | None = None) -> str:
    steps = [0, *(step for step in checkpoint_steps(directory.checkpoints) if step != but)]
    return f"Its kept steps are: {', '.join(map(str, steps))}"

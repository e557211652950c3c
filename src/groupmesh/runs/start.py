"""Makes a run's own copy of the weights that `start_from` names, so that it outlives them."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from groupmesh.config import Config
from groupmesh.config.schema import Lora
from groupmesh.data.snapshot import Spend, unlimited
from groupmesh.errors import UserError
from groupmesh.formats.object_store import pull_folder
from groupmesh.formats.policies import read_policy, seal_policy, weights_files
from groupmesh.runs.adapters import SETTINGS, plain_rank, write_plain
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import pull_history
from groupmesh.runs.references import parse_reference, resolve
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_FULL, WEIGHTS_KIND_LORA, PolicyVersion

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    weights: Path
    #: Of the run that they are from, or None for an adapter's folder.
    step: int | None = None


def copy_start(
    config: Config, target: Path, spend: Spend = unlimited, *, convert: bool = True
) -> Origin | None:
    """Makes `target` a policy and says where from, unless `start_from` comes to the base model.

    A shared service does not `convert` an adapter, which would run a team's patterns and pickles.
    """
    try:
        if not (origin := _locate(config)):
            return None
        source = origin.weights
        kind = WEIGHTS_KIND_LORA if (source / SETTINGS).exists() else WEIGHTS_KIND_FULL
        target.mkdir(parents=True)
        if kind == WEIGHTS_KIND_FULL or plain_rank(source):
            for file in filter(Path.exists, (*weights_files(source, kind), source / SETTINGS)):
                spend(file.stat().st_size)
                shutil.copyfile(file, target / file.name)
        elif convert:
            write_plain(source, target)
        else:
            raise UserError(
                "a mesh takes an adapter in safetensors, with one rank and scale. "
                "`groupmesh runs submit` converts any other"
            )
        seal_policy(target, PolicyVersion(kind=kind))
    except (UserError, OSError) as error:
        raise UserError(f"start_from: {error}") from None
    return origin


def fit_lora(config: Config, start: Path) -> None:
    """Gives the adapter room for the starting weights, or refuses a config that leaves none."""
    if not (lora := config.trainer.lora):
        return
    merge = "merge them with `groupmesh export`, and name that folder in `model`"
    if read_policy(start).kind == WEIGHTS_KIND_FULL:
        raise UserError(
            f"start_from: an adapter cannot hold a run's full weights. Set trainer.lora to null, "
            f"or {merge}"
        )
    if (rank := plain_rank(start) or 0) <= lora.rank:
        return
    if "rank" in lora.model_fields_set:
        raise UserError(
            f"start_from: its weights have rank {rank}, and trainer.lora.rank is {lora.rank}. "
            f"Raise that, or {merge}"
        )
    alpha = lora.alpha if "alpha" in lora.model_fields_set else lora.alpha * rank / lora.rank
    config.trainer.lora = Lora(rank=rank, alpha=alpha, targets=lora.targets)


def _locate(config: Config) -> Origin | None:
    run, step = parse_reference(config.start_from or "")
    if step is None and (run / SETTINGS).exists():
        return Origin(run)
    pull_history(RunDirectory(run))
    if not RunDirectory(run).description.exists():
        advice = " A whole model belongs in `model`" if (run / "config.json").exists() else ""
        raise UserError(f"{run} is neither a run's directory nor a PEFT adapter's folder.{advice}")
    kept = resolve(run, step)
    theirs = kept.directory.read().config
    if theirs.model != config.model:
        log.warning("start_from: %s trained %s, and not %s", run, theirs.model, config.model)
    elif not config.model_revision:
        config.model_revision = theirs.model_revision
    log.info("Starting from step %d of %s", kept.step, run)
    if not kept.weights:
        return None
    pull_folder(kept.weights)
    return Origin(kept.weights, kept.step)

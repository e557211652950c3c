"""Stages a run, for `train` and for a mesh alike: copies its inputs, checks and installs them."""

import filecmp
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from groupmesh.config import Config
from groupmesh.config.sources import FileSet
from groupmesh.data.archive import UploadedFolder
from groupmesh.data.snapshot import Spend, unlimited
from groupmesh.errors import UserError
from groupmesh.formats import object_store
from groupmesh.formats.policies import read_policy
from groupmesh.formats.storage import commit, fsync
from groupmesh.media.sources import Folder
from groupmesh.media.store import MediaStore
from groupmesh.runs.checkpoints import checkpoint_at
from groupmesh.runs.copying import copy_rows
from groupmesh.runs.directory import Change, RunDescription, RunDirectory
from groupmesh.runs.resume import ROWS, code_digests, differences, fixed_part, refusal
from groupmesh.runs.start import copy_start, fit_lora


class StagedRun:
    """A run's inputs in a scratch folder. `output_dir` is untouched until `install`."""

    def __init__(
        self, config: Config, scratch: Path, uploads: Path | None = None, spend: Spend = unlimited
    ) -> None:
        """On a mesh, `uploads` is the team's folder of files, and `spend` hears what is stored."""
        draft, directory = RunDirectory(scratch), RunDirectory(Path(config.output_dir))
        draft.dataset.mkdir(parents=True)
        options = draft.media, UploadedFolder if uploads else Folder, spend, bool(uploads)
        if _is_own_copy(config, directory):
            # It is not read again, so a run can go on when its files are lost, or when they no
            # longer read as they did at its start.
            shutil.copyfile(directory.train_rows, draft.train_rows)
            if directory.media.is_dir():
                shutil.copytree(directory.media, draft.media, symlinks=True)
            digest = directory.read().dataset_digest
        else:
            digest = copy_rows(config.data.train, config, draft.train_rows, *options)
        if config.data.eval:
            copy_rows(config.data.eval, config, draft.eval_rows, *options)
        self.draft, self.directory, self._spend, self._is_local = (
            draft,
            directory,
            spend,
            not uploads,
        )
        self.run = RunDescription(config, digest, code_digests(config, uploads))

    def settle(self, name: Path, step: int, *, may_replace: bool = False) -> Change:
        """Takes up the run in `output_dir`, saved at `step`, and returns what changes about it.

        With `may_replace` that run is forgotten. Otherwise a change that it cannot take is refused.
        """
        old = self.directory.read() if self.directory.description.exists() else None
        self._stage_start(None if may_replace else old)
        if not old:
            return {}
        change, config = differences(old, self.run), self.run.config
        if may_replace:
            return change
        if fixed := fixed_part(change):
            raise refusal(name, step, fixed, old.config, config)
        if step > config.trainer.steps:
            raise UserError(
                f"trainer.steps is {config.trainer.steps}, but {name} has trained {step}"
            )
        first, carried = old.first_slot, old.carried
        if ROWS in change:
            saved = checkpoint_at(self.directory.checkpoints, step)
            first, carried = (
                step * config.rollout.prompts_per_step,
                saved.passed_over if saved else [],
            )
        self.run = replace(
            self.run,
            changes=[*old.changes, *filter(None, [change])],
            first_slot=first,
            carried=carried,
        )
        return change

    def install(self) -> None:
        """Writes run.json before the rows, so that they are never taken for someone else's."""
        directory = self.directory
        directory.root.mkdir(parents=True, exist_ok=True)
        MediaStore(directory.media).take_from(MediaStore(self.draft.media))
        directory.write(self.run)
        object_store.push(directory.description)
        if self.draft.start.exists() or not self.run.config.start_from:
            object_store.remove(directory.start)
        if self.draft.start.exists():
            shutil.rmtree(moved := directory.start.with_suffix(".draft"), ignore_errors=True)
            for file in Path(shutil.move(self.draft.start, moved)).iterdir():
                fsync(file)
            commit(moved, directory.start)
            object_store.push(directory.start)
        directory.dataset.mkdir(exist_ok=True)
        for rows in list(self.draft.dataset.iterdir()):
            target = directory.dataset / rows.name
            (moved := target.with_suffix(".draft")).unlink(missing_ok=True)  # It could be a link.
            commit(Path(shutil.move(rows, moved)), target)
            object_store.push(target)

    def _stage_start(self, old: RunDescription | None) -> None:
        """A run that is resumed keeps its own copy, since the source may have moved on or gone."""
        config, own, copy = self.run.config, self.directory.start, self.draft.start
        kept, step = (old.config.start_from, old.start_step) if old else (None, None)
        config.start_from = config.start_from or kept
        if config.start_from and (config.start_from != kept or not own.exists()):
            if not (origin := copy_start(config, copy, self._spend, convert=self._is_local)):
                config.start_from = None
            elif kept and own.exists() and read_policy(own).digest == read_policy(copy).digest:
                config.start_from = kept  # These are the same weights under another name.
                shutil.rmtree(copy)
            else:
                step = origin.step
        if config.start_from:
            self.run = replace(self.run, start_step=step)
            fit_lora(config, copy if copy.exists() else own)


def _is_own_copy(config: Config, directory: RunDirectory) -> bool:
    source, *others = config.data.train
    if isinstance(source, FileSet) and config.data.curriculum:  # That has given it a name.
        source = source.path
    with suppress(OSError):
        if isinstance(source, str) and not others and directory.description.exists():
            return filecmp.cmp(source, directory.train_rows, shallow=False)
    return False

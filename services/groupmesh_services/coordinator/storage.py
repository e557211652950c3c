"""Each team's folder: the files that it has uploaded, and the directories of its runs.

A spec is only ever checked as text here. What it names is imported by the team's own workers.
"""

import json
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from groupmesh.config import Config
from groupmesh.config.engine import EngineSettings
from groupmesh.config.loading import validate
from groupmesh.config.sources import FileSet
from groupmesh.errors import UserError, suggest
from groupmesh.formats import object_store
from groupmesh.formats.storage import read_manifest, write_manifest
from groupmesh.protocol.seeds import derive_seed
from groupmesh.runs.checkpoints import versions
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import pull_inputs, pull_uploads
from groupmesh.runs.staging import StagedRun
from groupmesh.runs.transfer import CODE_PATH, UPLOAD_NAME, UPLOAD_NAMES
from groupmesh.server.links import refuse_links, unlinked
from groupmesh.server.statuses import Refusal, require
from groupmesh_services.coordinator.store import MAX_OPEN_SLOTS

_FOLDER = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_NOTE = "submitted.json"
_KEPT_UPLOAD_SECONDS = 3600


class Storage:
    def __init__(
        self, root: Path | None, models: Collection[str] = (), teachers: Collection[str] = ()
    ) -> None:
        self._teachers = [*models, *teachers]
        #: The arguments, as JSON can hold them.
        self.settings = root and str(root), list(models), list(teachers)
        self._root, self._models = root.resolve() if root else None, models

    def of(self, name: str) -> Path:
        """Returns the folder of a team or of a run, whose name has been checked."""
        if not self._root:
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, "the coordinator has no --storage")
        return unlinked(self._root / name)

    def bytes_of(self, team: str) -> int:
        return _bytes_in(self.of(team))

    def upload(self, team: str, folder: str, name: str) -> Path:
        require(_FOLDER.fullmatch(folder), "folder must be lower-case letters, digits and -")
        is_taken = UPLOAD_NAME.fullmatch(name) or CODE_PATH.fullmatch(name)
        require(is_taken, f"{name!r:.100}: a mesh takes {UPLOAD_NAMES}")
        return self.of(f"{team}/files/{folder}/{name}")

    def install(self, run: str, config_json: str, request_id: str, limit: int) -> RunDirectory:
        """Nothing changes unless the spec and every row are good, and fit the team's `limit`."""
        team, directory = run.partition("/runs/")[0], RunDirectory(self.of(run))
        self.of(team).mkdir(parents=True, exist_ok=True)
        pull_inputs(self.readable(directory))
        config = self._config(team, config_json, directory)
        # The rows of a run that is resumed take the place of those that it has.
        room = limit - self.bytes_of(team) + _bytes_in(unlinked(directory.dataset))
        room += _bytes_in(unlinked(directory.media))

        def spend(size: int) -> None:
            nonlocal room
            if (room := room - size) < 0:
                raise over_quota(limit, "with these rows unpacked, ")

        with tempfile.TemporaryDirectory(
            prefix=self._draft_prefix(request_id), dir=self.of(team)
        ) as draft:
            saved = (step for step, _ in versions(directory.checkpoints))
            try:
                staged = StagedRun(config, Path(draft), files := self.of(f"{team}/files"), spend)
                staged.settle(Path(run), max(saved, default=0))
            except UserError as error:
                text = str(error).replace(f"{files}/", "").replace(f"{self._root}/", "")
                raise UserError(text) from None
            # A deleted run's trainer may have written something as it stopped.
            stale = directory.dataset if self.has(run) else directory.root
            object_store.remove(unlinked(stale))
            unlinked(directory.media)  # Staging takes long, so it is checked again.
            staged.install()
        self.write_note(run, {"request_id": request_id})
        return directory

    def discard_draft(self, team: str, request_id: str) -> None:
        """Removes what an `install` that was killed has left."""
        for draft in self.of(team).glob(f"{self._draft_prefix(request_id)}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _draft_prefix(self, request_id: str) -> str:
        return f".{derive_seed(request_id):x}-"

    def ended_at(self, run: str) -> float | None:
        """Returns when a run ended, or last saved a state if that is later."""
        if not (note := self.note(run)).get("ending"):
            return None
        times = [note.get("ended") or self.of(f"{run}/{_NOTE}").stat().st_mtime]
        saved = versions(unlinked(RunDirectory(self.of(run)).checkpoints))
        return float(max(times + [object_store.changed_at(folder) for _, folder in saved]))

    def has(self, run: str) -> bool:
        return object_store.exists(RunDirectory(self.of(run)).description)

    def remove(self, run: str) -> None:
        """Moves it aside first, so that a crash leaves no half of a run to be resumed."""
        team = run.partition("/runs/")[0]
        if object_store.key_of(root := self.of(run)):  # Which has no move.
            for path in (root / _NOTE, RunDirectory(root).description, root):
                object_store.remove(path)
            for folder in self._unused_uploads(team):
                object_store.remove(folder)
            return
        (aside := self.of(f"{team}/deleted")).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            self.of(run).rename(aside / secrets.token_hex(8))
        for folder in self._unused_uploads(team):
            folder.rename(aside / secrets.token_hex(8))
        shutil.rmtree(aside, ignore_errors=True)

    def readable(self, directory: RunDirectory) -> RunDirectory:
        """A team's trainer can write in its folder, and must not point us at another's."""
        if self._root and directory.root.is_relative_to(self._root):
            unlinked(directory.description)
            unlinked(directory.train_rows)
        return directory

    def note(self, run: str) -> dict[str, Any]:
        """Stores what Redis is rebuilt from: the `request_id`, and how the run ended if it has."""
        with suppress(OSError, ValueError):
            if self._root and object_store.pull(path := self.of(f"{run}/{_NOTE}")):
                return read_manifest(path)
        return {}

    def note_end(self, run: str, **ending: Any) -> None:
        if note := self.note(run):
            self.write_note(run, note | {"ending": ending, "ended": time.time()})

    def runs(self) -> list[str]:
        teams = object_store.children(self._root / "teams") if self._root else ()
        runs = (run for team in teams for run in self._runs_of(f"teams/{team}"))
        return [run for run in runs if self._root and object_store.exists(self._root / run / _NOTE)]

    def holds(self, directory: str) -> bool:
        """Tells if a run was submitted here, and is not one of `groupmesh train`."""
        return bool(self._root and Path(directory).is_relative_to(self._root))

    def _runs_of(self, team: str) -> list[str]:
        assert self._root
        return [f"{team}/runs/{name}" for name in object_store.children(self._root / team / "runs")]

    def write_note(self, run: str, note: dict[str, Any]) -> None:
        write_manifest(path := self.of(f"{run}/{_NOTE}"), note)
        object_store.push(path)

    def _unused_uploads(self, team: str) -> list[Path]:
        """Finds uploads that no run names, except recent ones, which may be for a run that is about
        to be submitted."""
        files, named = self.of(f"{team}/files"), set()
        for run in self._runs_of(team):
            if object_store.pull(path := files.parents[2] / run / "run.json") and path.is_file():
                named.update(re.findall(f"/files/({_FOLDER.pattern})/", path.read_text("latin-1")))
        old = time.time() - _KEPT_UPLOAD_SECONDS
        unnamed = (files / name for name in object_store.children(files) if name not in named)
        return [folder for folder in unnamed if object_store.changed_at(folder) < old]

    def _config(self, team: str, config_json: str, directory: RunDirectory) -> Config:
        try:
            given = json.loads(config_json)
        except (ValueError, RecursionError) as error:
            raise UserError(f"config_json is not JSON: {error}") from None
        require(isinstance(given, dict), "config_json must be an object")
        if not isinstance(model := given.get("model"), str) or model not in self._models:
            raise UserError(
                f"model: this mesh does not serve {model!r:.200}. "
                f"{suggest(str(model)[:200], self._models)}"
            )
        files = self.of(f"{team}/files")
        if str(start := given.get("start_from")).startswith(f"{team}/runs/"):
            given["start_from"] = f"{self._root}/{start}"
        config = validate(Config, given | {"output_dir": str(directory.root)}, "the config", files)
        if config.teacher and config.teacher.model not in self._teachers:
            raise UserError(
                f"teacher.model: this mesh does not serve {config.teacher.model!r:.200}. "
                f"{suggest(config.teacher.model[:200], self._teachers)}"
            )
        _settle_engine(config)
        if config.rollout.prompts_per_step * (config.rollout.max_staleness + 1) > MAX_OPEN_SLOTS:
            raise UserError(
                f"rollout: prompts_per_step x (max_staleness + 1) is above {MAX_OPEN_SLOTS:,}"
            )
        if config.model_revision:
            raise UserError("model_revision: a mesh serves the one that its operator has chosen")
        if config.vision.family and ".py:" in config.vision.family:
            raise UserError("vision.family: on a mesh, name the module that its engines were given")
        pull_uploads(config.model_dump_json(), also=("data", "start_from"))
        for key in ("train", "eval"):
            for entry in getattr(config.data, key) or ():
                source = entry.path if isinstance(entry, FileSet) else entry
                is_ours = isinstance(source, str) and Path(source).parent.parent == files
                if not is_ours or not unlinked(Path(source)).is_file():
                    raise UserError(f"data.{key}: each entry must be a `path` that UploadFile gave")
        refuse_links(directory.start)
        if config.start_from:
            source = Path(config.start_from)
            if source.parent not in (files, self.of(f"{team}/runs")):
                raise UserError(f"start_from: must be {team}/runs/RUN, or an uploaded folder")
            refuse_links(source)
            refuse_links(source.with_name(source.name.rpartition("@")[0] or source.name))
        return config


def _settle_engine(config: Config) -> None:
    engine = config.engine
    if not config.trainer.lora:
        if engine.urls or ".py:" in engine.kind:
            raise UserError("engine: on a mesh, a run's own engines are installed on its hosts")
        return
    if engine.model_copy(update={"probe": None}) != EngineSettings():
        raise UserError(
            "engine: a mesh's shared engines are its operator's to set, `probe` aside. A run has "
            "engines of its own if trainer.lora is null"
        )
    # The trainer cannot tell what kind the engines are.
    config.engine = engine.model_copy(
        update={"share_gpu": False, "probe": engine.probe is not False}
    )


def over_quota(limit: int, cause: str = "") -> Refusal:
    return Refusal(
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        f"{cause}there is no room: the team may store {limit:,} bytes. Delete a run to make room",
    )


def _bytes_in(root: Path) -> int:
    return sum(object_store.sizes(root).values())

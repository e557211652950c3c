"""A small blocking client of a shared mesh. See docs/teams.md."""

import hashlib
import io
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import grpc

from groupmesh import rpc
from groupmesh.config import Config, load_config
from groupmesh.data.archive import archive_media
from groupmesh.data.findings import Findings
from groupmesh.data.layouts import Purpose
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.runs.adapters import MATRICES, SETTINGS
from groupmesh.runs.copying import purpose_of, report
from groupmesh.runs.references import parse_reference
from groupmesh.runs.start import copy_start
from groupmesh.runs.transfer import copy_run
from groupmesh.runs.uploads import code_uploads, data_files
from groupmesh.v1 import runs_pb2 as pb
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh.v1.teams_pb2 import GetUsageRequest, IdentifyRequest, Usage
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub

__all__ = ["Client"]
_CHUNK_BYTES = 2**20
_PATIENCE_SECONDS = 10
_MESH_RUN = re.compile(r"(teams/[a-z0-9-]+/runs/)?[a-z0-9-]+(@\w+)?")
_OUR_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


class Client:
    """A run is given by its id or its whole name. A refusal raises UserError."""

    def __init__(self, address: str, token: str | None = None, team: str | None = None) -> None:
        """The token defaults to GROUPMESH_TOKEN. Only an admin has to name a team."""
        self._address, self._team = address, team
        self._channel = rpc.connect_blocking(address, token)
        self._runs, self._teams = RunServiceStub(self._channel), TeamServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._channel.close()

    @property
    def parent(self) -> str:
        if self._team is None:
            if not (name := self._call(self._teams.Identify, IdentifyRequest()).team.name):
                raise UserError("this token belongs to no team, so name one (--team)")
            self._team = str(name).removeprefix("teams/")
        return f"teams/{self._team}"

    def submit(
        self,
        config: str | Path | Mapping[str, Any],
        overrides: Sequence[str] = (),
        run_id: str = "",
        request_id: str = "",
    ) -> pb.Run:
        """Uploads the data and its media, and the config's code with the files that it needs.

        The config is a file or a dict. The same `request_id` makes one run. The `run_id` of one
        that has ended resumes it.
        """
        source = config if isinstance(config, Mapping) else Path(config)
        folder = source.parent if isinstance(source, Path) else Path.cwd()
        loaded = load_config(source, ["output_dir=unused", *overrides])
        spec = self._with_uploads(loaded) | {"start_from": self._start(loaded, folder)}
        request = pb.CreateRunRequest(
            parent=self.parent,
            run_id=run_id,
            request_id=request_id or secrets.token_hex(16),
            config_json=json.dumps(spec),
        )
        run: pb.Run = self._call(self._runs.CreateRun, request).run
        return run

    def get(self, run: str) -> pb.Run:
        found: pb.Run = self._call(self._runs.GetRun, pb.GetRunRequest(name=self._name(run))).run
        return found

    def runs(self) -> Iterator[pb.Run]:
        request = pb.ListRunsRequest(parent=self.parent)
        while True:
            page = self._call(self._runs.ListRuns, request)
            yield from page.runs
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def watch(self, run: str) -> Iterator[pb.Run]:
        """Yields the run now and at each change, until it ends. It outlasts a broken connection."""
        last = self.get(run)
        yield last
        while last.state in (pb.RUN_STATE_PENDING, pb.RUN_STATE_RUNNING):
            try:
                for response in self._runs.WatchRun(pb.WatchRunRequest(name=last.name)):
                    if response.run != last:
                        yield (last := response.run)
            except grpc.RpcError as error:
                # A coordinator whose Redis was wiped is about to restore the run.
                if not rpc.is_outage(error) and error.code() != grpc.StatusCode.NOT_FOUND:
                    raise self._refusal(error) from None
                time.sleep(0.5)

    def logs(self, run: str, follow: bool = False) -> Iterator[str]:
        """Yields the last 2,000 lines of a run's log. `follow` goes on until the run ends."""
        request = pb.ReadLogsRequest(name=self._name(run))
        while True:
            page = self._call(self._runs.ReadLogs, request)
            request.after = page.after
            yield from page.lines
            if not page.lines:
                if not follow:
                    return
                follow = self.get(run).state in (pb.RUN_STATE_PENDING, pb.RUN_STATE_RUNNING)
                time.sleep(1)  # Workers send their lines twice a second.

    def cancel(self, run: str) -> pb.Run:
        ended: pb.Run = self._call(
            self._runs.CancelRun, pb.CancelRunRequest(name=self._name(run))
        ).run
        return ended

    def download(self, run: str, folder: str | Path) -> None:
        """Makes a new or empty folder a copy of the run's directory, even while it runs."""
        copy_run(self._files(run), partial(self._fetch, run), Path(folder))

    def delete(self, run: str) -> None:
        """Removes a run that has ended, and its checkpoints, for good."""
        self._call(self._runs.DeleteRun, pb.DeleteRunRequest(name=self._name(run)))

    def usage(self) -> Usage:
        used: Usage = self._call(self._teams.GetUsage, GetUsageRequest(team=self.parent)).usage
        return used

    def _name(self, run: str) -> str:
        return run if run.startswith("teams/") else f"{self.parent}/runs/{run}"

    def _files(self, run: str) -> dict[str, int]:
        request = pb.ListRunFilesRequest(name=self._name(run))
        listed = self._call(lambda given: list(self._runs.ListRunFiles(given)), request)
        return {path: size for response in listed for path, size in response.sizes.items()}

    def _read(self, run: str, path: str, offset: int = 0) -> bytes:
        self._fetch(run, path, content := io.BytesIO(), offset)
        return content.getvalue()

    def _fetch(self, run: str, path: str, file: BinaryIO, offset: int = 0) -> None:
        def from_the_start(request: pb.ReadRunFileRequest) -> None:
            file.truncate(file.seek(0))
            file.writelines(chunk.content for chunk in self._runs.ReadRunFile(request))

        request = pb.ReadRunFileRequest(name=self._name(run), path=path, offset=offset)
        self._call(from_the_start, request)

    def _with_uploads(self, config: Config) -> dict[str, Any]:
        spec = config.model_dump(mode="json", exclude={"output_dir"})
        if lora := config.trainer.lora:  # The mesh may raise an unset rank for `start_from`.
            spec["trainer"]["lora"] = lora.model_dump(exclude_unset=True)
        for key in ("train", "eval"):
            if getattr(config.data, key):
                findings, spec["data"][key] = Findings(), []
                for file, source in data_files(config, key):
                    path = self._upload_rows(file, config, findings, purpose_of(config, key))
                    spec["data"][key].append({"path": path, **source} if source else path)
                report(findings, config, key)
        entries = [*spec["reward"], *spec["tools"], *filter(None, [spec["environment"]])]
        names = [entry["name"] for entry in entries]
        names += [*spec["rollout"]["agents"], *spec["algorithm"]["plugins"]]
        places = {name: name for name in names}  # What is built in or installed keeps its name.
        for root, (named, code) in code_uploads(names).items():
            folder = self._upload(code, root)
            places |= {name: f"{folder}/{Path(name).relative_to(root)}" for name in named}
        for entry in entries:
            entry["name"] = places[entry["name"]]
        for section, key in (("rollout", "agents"), ("algorithm", "plugins")):
            spec[section][key] = [places[name] for name in spec[section][key]]
        return spec

    def _start(self, config: Config, folder: Path) -> str | None:
        """Uploads the weights that `start_from` names here, or else names a run on the mesh."""
        if not config.start_from:
            return None
        written = os.path.relpath(config.start_from, folder)
        if _MESH_RUN.fullmatch(written) and not parse_reference(config.start_from)[0].exists():
            return self._name(written)
        with tempfile.TemporaryDirectory() as scratch:
            if not copy_start(config, copy := Path(scratch, "start")):
                return None
            if not (copy / SETTINGS).exists():
                raise UserError("start_from: full weights are not uploaded. Name a run on the mesh")
            return self._upload([copy / SETTINGS, copy / MATRICES])

    def _upload_rows(self, file: Path, config: Config, findings: Findings, purpose: Purpose) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            archive = archive_media(file, config.data, Path(scratch), findings, purpose)
            return f"{self._upload([file, archive] if archive else [file])}/{file.name}"

    def _upload(self, files: list[Path], root: Path | None = None) -> str:
        """Uploads files into a folder that is named for their contents, and returns it.

        Files keep their paths below `root`. With no root, they keep only their names.
        """
        digest = hashlib.sha256()
        names = {file: file.relative_to(root or file.parent).as_posix() for file in files}
        for file, name in names.items():
            with file.open("rb") as content:
                digest.update(name.encode() + hashlib.file_digest(content, "sha256").digest())
        folder, parent = digest.hexdigest()[:32], self.parent

        def chunks(file: Path) -> Iterator[pb.UploadFileRequest]:
            yield pb.UploadFileRequest(
                parent=parent, folder=folder, name=names[file], size=file.stat().st_size
            )
            with file.open("rb") as content:
                while chunk := content.read(_CHUNK_BYTES):
                    yield pb.UploadFileRequest(content=chunk)

        for file in files:
            self._call(lambda path: self._runs.UploadFile(chunks(path)), file)
        return folder

    def _call(self, method: Callable[[Any], Any], request: object) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return method(request)
            except grpc.RpcError as error:
                if not rpc.is_outage(error) or time.monotonic() > deadline:
                    raise self._refusal(error) from None
            time.sleep(0.25)

    def _refusal(self, error: Any) -> GroupmeshError:
        if error.code() in _OUR_FAULTS:
            return GroupmeshError(f"the mesh at {self._address} does not answer: {error.details()}")
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return UserError(f"{error.details()}. Set GROUPMESH_TOKEN or GROUPMESH_TOKEN_FILE")
        return UserError(error.details())

"""A host leads each of its team's runs that fit the shared trainer, in a thread of its own."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from groupmesh.errors import GroupmeshError, describe
from groupmesh.process import run_logs
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import pull_inputs
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh_trainer.checkpoint.disk import disk_errors
from groupmesh_trainer.elastic.place import Place
from groupmesh_trainer.loop.leader import lead
from groupmesh_trainer.loop.link import Fenced, Link
from groupmesh_trainer.shared.remote import AdapterLost, RemoteLearner

log = logging.getLogger(__name__)


class SharedLoop:
    def __init__(self, place: Place, trainer: AdapterServiceStub, dtype: str) -> None:
        self._place, self._trainer, self._dtype = place, trainer, dtype
        self._stop, self._lost = threading.Event(), threading.Event()

    async def take_part(self) -> None:
        """Leads the run until this host loses its place. If cancelled, it lets the run save."""
        place, loop = self._place, asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1)
        try:
            while await place.keep():
                place.starts += 1
                attempt = loop.run_in_executor(thread, self._attempt, loop)
                while not (await asyncio.wait([attempt], timeout=0.5))[0]:
                    if not await place.keep():
                        return
                if (trouble := attempt.result()) and place.is_spent:
                    await place.give_up(
                        f"the trainer failed again and again, with no new step: {trouble}"
                    )
        except asyncio.CancelledError:
            self._stop.set()
            deadline = place.config.recovery.save_deadline
            await asyncio.wait([loop.run_in_executor(thread, int)], timeout=deadline)
            raise
        finally:
            self._lost.set()
            thread.shutdown(wait=False)

    def _is_told_to_stop(self) -> bool:
        """A loop that has lost its place saves nothing: the run has ended, or is another's."""
        if self._lost.is_set():
            raise Fenced("this host no longer has the run")
        return self._stop.is_set()

    def _attempt(self, loop: asyncio.AbstractEventLoop) -> str:
        """Returns what went wrong, if the run is to be tried again."""
        site, run, config = self._place.site, self._place.run, self._place.config
        run_logs.current_run.set(run.name)
        with (
            closing(Link(site.coordinator, run.name, site.gateway, loop=loop)) as link,
            closing(
                RemoteLearner(config, self._dtype, self._trainer, link, self._is_told_to_stop)
            ) as learner,
        ):
            try:
                with disk_errors((directory := RunDirectory(Path(run.directory))).root):
                    pull_inputs(directory)
                    if lead(learner, link, directory, site.agent_loop, site.reward):
                        link.finish()
            except GroupmeshError as error:
                with suppress(Fenced):
                    link.fail(error)
            except Exception as error:
                is_foreseen = isinstance(error, Fenced | AdapterLost)
                log.warning("%s stops: %s", run.name, error, exc_info=not is_foreseen)
                return describe(error)
        return ""

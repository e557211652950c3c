"""Checks and installs a submitted run in a process of its own, whose memory is capped.

A small file can decode to any size, and reading rows would keep the coordinator's other calls
waiting for Python's lock.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from grpc import StatusCode

from groupmesh.errors import UserError
from groupmesh.formats import object_store
from groupmesh.process.tether import python_module, tethered
from groupmesh.server.statuses import Refusal, refusal_for
from groupmesh_services.coordinator.storage import Storage

MEMORY_BYTES = 2**30


async def install(storage: Storage, *arguments: Any) -> None:
    """Does `Storage.install`."""
    process = await asyncio.create_subprocess_exec(
        *tethered(*python_module(__name__)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    talking = asyncio.create_task(
        process.communicate(json.dumps([storage.settings, arguments]).encode())
    )
    try:
        while not (await asyncio.wait([talking], timeout=0.02))[0]:
            with suppress(psutil.Error):
                if psutil.Process(process.pid).memory_info().rss > MEMORY_BYTES:
                    raise UserError(
                        f"data: reading a row takes more than {MEMORY_BYTES >> 20} MiB of memory"
                    )
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        output, _ = await talking
    if not output:
        raise Refusal(
            StatusCode.INTERNAL, "the run could not be staged. The coordinator's log says why"
        )
    if refusal := json.loads(output):
        raise Refusal(StatusCode[refusal[0]], refusal[1])


def _main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.nice(10)
    object_store.fail_in_outages()
    (root, *models), arguments = json.load(sys.stdin)
    outcome = None
    try:
        Storage(root and Path(root), *models).install(*arguments)
    except object_store.StoreUnavailable as error:
        outcome = StatusCode.UNAVAILABLE.name, str(error)
    except (Refusal, UserError) as error:
        outcome = refusal_for(error).code.name, str(error)
    with answer:
        json.dump(outcome, answer)


if __name__ == "__main__":
    _main()

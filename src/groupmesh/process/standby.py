"""A service on standby does its slow imports while a run is checked, and then waits for a file."""

import asyncio
from pathlib import Path

#: Trainer hosts wait for this file in the mesh's scratch folder, and engines for their configs.
RELEASED = "released"


async def wait_for_file(path: Path) -> None:
    while not path.exists():
        await asyncio.sleep(0.05)

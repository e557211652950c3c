"""The built-in engine."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from groupmesh.config import Config
from groupmesh.entry import run_process
from groupmesh.models.files import locate_model
from groupmesh.models.loading import load_model, pick_device, pick_dtype
from groupmesh_services.engine.servicer import Engine
from groupmesh_services.serving import argument_parser, serve

log = logging.getLogger(__name__)


def build(config: Config, device_index: int) -> Engine:
    device = pick_device(device_index)
    folder = locate_model(config.model, config.model_revision)
    model = load_model(folder, pick_dtype(config.dtype, device), device)
    engine = Engine(model, config.engine, config.model_revision or "")
    log.info("%s on %s in %s", type(engine.runner).__name__, device, model.dtype)
    return engine


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--config", type=Path, required=True, help="a JSON config, for its model")
    parser.add_argument("--device", type=int, default=0, help="which GPU, if there are any")
    arguments = parser.parse_args()
    config = Config.model_validate_json(arguments.config.read_bytes())
    # One thread does all of the torch work, because each that computes gets its own OpenMP pool.
    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    engine = await loop.run_in_executor(thread, build, config, arguments.device)

    async def sample() -> None:
        await loop.run_in_executor(thread, engine.scheduler.run)

    try:
        await serve(arguments.listen, [engine], sample())
    finally:
        engine.scheduler.stop()


run_process(lambda: asyncio.run(main()))

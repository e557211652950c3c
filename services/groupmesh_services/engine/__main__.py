"""An engine."""

import argparse
import importlib
from pathlib import Path

from groupmesh.config import Config
from groupmesh.config.shared_engine import engine_config
from groupmesh.engines import Engine
from groupmesh.errors import UserError, describe
from groupmesh.formats.object_store import location
from groupmesh.memory.machine import this_machine
from groupmesh.memory.shape import shape_of
from groupmesh.memory.sizing import engine_share, size_engine, unset_limits
from groupmesh.models.files import locate_model, model_limits
from groupmesh.plugins.loading import import_target
from groupmesh.process.entry import run_service
from groupmesh.process.hardware import engine_kind, gpu_ids
from groupmesh.process.standby import wait_for_file
from groupmesh.rpc.credentials import own_token
from groupmesh.server.access import Guard, asking
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh_services.engine.servicer import EngineServicer


def build(config: Config, folder: Path, index: int) -> Engine:
    match kind := engine_kind(config.engine):
        case "builtin":
            from groupmesh_services.engine.builtin.engine import BuiltInEngine

            return BuiltInEngine(folder, config, index)
        case "vllm":
            from groupmesh_services.engine.vllm import VllmEngine

            return VllmEngine(folder, config, index)
        case "openai":
            raise UserError("engine.kind: a chat server needs no engine process")
    try:
        engine = import_target(kind, Path())(folder, **config.engine.options)
        if not isinstance(engine, Engine):
            raise UserError(f"{kind} is not a subclass of groupmesh.engines.Engine")
    except Exception as error:
        raise UserError(f"engine.kind: {describe(error)}") from error
    return engine


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="model, dtype and engine.*"
    )
    parser.add_argument("--config", type=Path, help="a whole JSON config, in place of those")
    parser.add_argument("--index", type=int, default=0, help="which GPU, or which of engine.urls")
    parser.add_argument("--storage", help="the coordinator's, to keep teams' weights apart")
    parser.add_argument("--of-one-run", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--coordinator", help="host:port, to check a monitor's token")
    parser.add_argument("--standby", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.standby:  # `train` writes the config once its checks have passed.
        importlib.import_module("groupmesh_services.engine.builtin.engine")
        await wait_for_file(arguments.config)
    if arguments.config:
        config = Config.model_validate_json(arguments.config.read_bytes())
    else:
        config = engine_config(arguments.settings)
    folder = locate_model(config.model, config.model_revision, weights=not config.engine.urls)
    # `train` has set these already, knowing what the trainer needs.
    if gpu_ids() and unset_limits(config.engine) and not config.engine.urls:
        machine = this_machine()
        room = engine_share(config, machine.gpus) * machine.capacity
        size_engine(config, shape_of(folder, config.vision.family), machine, room)
    engine = build(config, folder, arguments.index)
    try:
        await engine.start()
        storage = location(arguments.storage) if arguments.storage else None
        servicer = EngineServicer(
            engine, config, model_limits(folder), storage, arguments.of_one_run
        )
        guard = Guard(own_token(), asking(arguments.coordinator) if arguments.coordinator else None)
        await serve(arguments, guard, application(guard), [servicer], servicer.watch())
    finally:
        await engine.close()


run_service("engine", main)

"""A trainer host: claims a team's runs, one at a time, and starts torchrun for each."""

import argparse
import asyncio
import os
import secrets
import signal
import sys
import tempfile
from collections import deque

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.entry import run_process
from groupmesh.tether import python_module, tethered, tethered_by_launcher
from groupmesh.v1.runs_pb2 import Run
from groupmesh.v1.training_pb2 import ClaimRunRequest, FinishRunRequest
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub

# torchrun ends a failure with about 25 lines of its own, and the cause comes before them.
_LOG_LINES = 50


def torchrun(run: Run, arguments: argparse.Namespace, scratch: str) -> list[str]:
    """Ranks meet through files, because torch's TCP store listens on every interface."""
    rank = python_module(
        "groupmesh_trainer.rank",
        f"--coordinator={arguments.coordinator}",
        f"--agent-loop={arguments.agent_loop}",
        f"--reward={arguments.reward}",
        f"--run={run.name}",
        f"--directory={run.directory}",
        f"--meeting-file={scratch}/ranks",
    )
    return python_module(
        "torch.distributed.run",
        "--nnodes=1",
        f"--nproc-per-node={Config.model_validate_json(run.config_json).trainer.processes}",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={scratch}/rendezvous",
        f"--rdzv-id={secrets.token_hex(8)}",
        f"--log-dir={scratch}",
        "--local-addr=127.0.0.1",
        "--monitor-interval=0.5",
        "--no-python",
        "--",
        *tethered_by_launcher(*rank),
    )


async def train(run: Run, arguments: argparse.Namespace) -> str:
    """Returns what went wrong, if anything. Cancelling it lets the ranks save first."""
    tail: deque[bytes] = deque(maxlen=_LOG_LINES)

    async def relay(output: asyncio.StreamReader) -> None:
        while chunk := await output.read(2**16):
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()
            tail.extend(((tail.pop() if tail else b"") + chunk)[-(2**16) :].split(b"\n"))

    with tempfile.TemporaryDirectory(prefix="groupmesh-", dir=arguments.scratch) as scratch:
        process = await asyncio.create_subprocess_exec(
            *tethered(*torchrun(run, arguments, scratch)),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )
        assert process.stdout
        relaying = asyncio.create_task(relay(process.stdout))
        try:
            await process.wait()
        except asyncio.CancelledError:
            process.terminate()
            raise
        finally:
            await relaying
    if process.returncode == 0:
        return ""
    ending = b"\n".join(tail).decode(errors="replace")
    return f"the trainer died (exit code {process.returncode}). The end of its log:\n{ending}"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coordinator", "agent-loop", "reward"):
        parser.add_argument(f"--{name}", required=True, help="host:port")
    parser.add_argument("--team", default="local", help="whose runs to train")
    parser.add_argument("--scratch", help="a folder for temporary files")
    arguments = parser.parse_args()
    stub = TrainingServiceStub(rpc.connect(arguments.coordinator))

    async def host() -> None:
        while True:
            request = ClaimRunRequest(
                parent=f"teams/{arguments.team}", wait_seconds=30, host=secrets.token_hex(8)
            )
            run = (await rpc.call(stub.ClaimRun, request)).run
            if run.name and (error := await train(run, arguments)):
                await rpc.call(stub.FinishRun, FinishRunRequest(run=run.name, error=error))

    hosting = asyncio.create_task(host())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, hosting.cancel)
    await asyncio.wait([hosting])
    if not hosting.cancelled():
        hosting.result()


run_process(lambda: asyncio.run(main()))

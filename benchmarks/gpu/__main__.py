"""Checks and times groupmesh on this machine's GPU, with no network. It exits 1 on a failure."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import ROOT
from benchmarks.gpu.environment import make_environment, variables
from benchmarks.gpu.report import Report, all_is_well, read_rows, table

# This process imports only the standard library, since the wheels are not installed yet.
_GROUPS = {
    "check": [
        *("machine", "train", "methods", "families", "sharing", "shared", "contract", "memory"),
        "vllm",
    ],
    "bench": ["step-0.5b", "step-vllm", "update-8b", "engine-8b", "step-8b"],
}
_PARTS = [part for group in _GROUPS.values() for part in group]
_KEPT = ("*.log", "*.out", "metrics.jsonl", "config.yaml")
_MODELS_BYTES = 20e9


def _arguments() -> argparse.Namespace:
    listed = "; ".join(f"{name} is {', '.join(parts)}" for name, parts in _GROUPS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(_GROUPS), help=f"{listed} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small shapes")
    parser.add_argument("--wheels", type=Path, help="(default: wheels/, if it is there)")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/gpu"), help="for table.txt and logs.tar.gz"
    )
    parser.add_argument("--limit", type=float, default=450, help="seconds for each part")
    parser.add_argument("--vllm", default="vllm", help="its program (default: the one installed)")
    arguments = parser.parse_args()
    arguments.parts = [part for name in arguments.parts for part in _GROUPS.get(name, [name])]
    if unknown := [part for part in arguments.parts if part not in _PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: {listed}")
    if arguments.wheels and not arguments.wheels.is_dir():
        parser.error(f"--wheels: there is no folder {arguments.wheels}. See `make gpu-wheels`")
    if not arguments.rehearse and not _has_gpu():
        parser.error("nvidia-smi lists no GPU. With --rehearse, this runs on the CPU")
    return arguments


def _has_gpu() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output(["nvidia-smi", "--list-gpus"])
        return b"GPU" in listed and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return False


def _models_folder() -> tempfile.TemporaryDirectory[str]:
    """Prefers memory, because 16 GB of weights would keep a slow disk busy for minutes."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 * _MODELS_BYTES
    return tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None)


def _run_part(command: list[str], log: Path, limit: float, report: Report) -> None:
    """Ends the part's whole process group. A mesh's processes are tethered to one in it."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=ROOT,
            env=variables(),
            start_new_session=True,
        )
    try:
        if code := process.wait(limit):
            report.fail("The part", f"{log.read_text(errors='replace')} (exit code {code})")
    except subprocess.TimeoutExpired:
        report.fail("The part", f"it was stopped after {limit:g} s")
    except KeyboardInterrupt:
        report.fail("The part", "the command was interrupted")
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _keep_logs(folder: Path, kept: Path) -> None:
    """Copies what explains a failure, and deletes the weights and checkpoints."""
    for path in (path for pattern in _KEPT for path in folder.rglob(pattern)):
        (target := kept / path.relative_to(folder.parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    shutil.rmtree(folder, ignore_errors=True)


def _run_parts(arguments: argparse.Namespace, scratch: Path, models: str, rows: Path) -> None:
    wheels = sorted((arguments.wheels or ROOT / "wheels").glob("*.whl"))
    try:
        python = make_environment(scratch / "environment", wheels)
    except subprocess.CalledProcessError:
        sys.exit("the wheels did not install. They are for Python 3.12 on x86-64 Linux")
    vllm = shutil.which(arguments.vllm, path=variables()["PATH"])
    shared = [f"--models={models}", f"--rows={rows}"] + ["--rehearse"] * arguments.rehearse
    shared += [f"--vllm={os.path.abspath(vllm)}"] if vllm else []
    for part in dict.fromkeys(arguments.parts):
        (folder := scratch / part).mkdir()
        command = [str(python), "-m", "benchmarks.gpu.part", part, f"--folder={folder}", *shared]
        known, started = len(read_rows(rows)), time.monotonic()
        try:
            report = Report(rows, part, arguments.rehearse)
            _run_part(command, folder / "part.log", arguments.limit, report)
        finally:
            # After each part, in case the whole command is killed.
            _keep_logs(folder, scratch / "logs")
            shutil.make_archive(str(arguments.output / "logs"), "gztar", scratch, "logs")
            (arguments.output / "table.txt").write_text(table(read_rows(rows)) + "\n")
        summary = table(read_rows(rows)[known:]).rpartition("\n")[2]
        print(f"{part}, {time.monotonic() - started:.0f} s: {summary}", file=sys.stderr, flush=True)


def main() -> None:
    arguments = _arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        _models_folder() as models,
    ):
        with suppress(KeyboardInterrupt):
            _run_parts(arguments, Path(scratch), models, Path(scratch, "rows.jsonl"))
        rows = read_rows(Path(scratch, "rows.jsonl"))
    print(table(rows))
    is_complete = {row.part for row in rows} == set(arguments.parts)
    sys.exit(not (is_complete and all_is_well(rows)))


main()

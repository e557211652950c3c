"""Fills a folder with the wheels that the offline GPU host lacks. This needs a network, and uv."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import ROOT

LIMIT_MIB = 64
_HOST = Path(__file__).with_name("host.txt")
#: Only `groupmesh ui` needs these, and they would take a sixth of the limit.
UNUSED = ("plotly", "narwhals")
_PYTHON, _NEWEST_GLIBC = "3.12", 35
# Beside the package's own dependencies: the peer, and what the `contract` part runs under.
_TOOLS = ("trl==1.20.0", "pytest-asyncio", "pytest-timeout")
# The CUDA libraries, which came with the host's torch.
_WITH_TORCH = ("nvidia-", "cuda-")


def _requirements(text: str) -> dict[str, str]:
    """Returns the lines of a requirements file, by their package's name."""
    return {found[1]: found[0] for found in re.finditer(r"^(\w[\w.-]*).*", text, re.MULTILINE)}


def to_take_along(resolved: str) -> list[str]:
    """Returns the pins of a resolution, without those of what the host has."""
    there = _requirements(_HOST.read_text())
    return [
        pin
        for name, pin in _requirements(resolved).items()
        if name not in (*there, *UNUSED) and not name.startswith(_WITH_TORCH)
    ]


def _resolve(scratch: Path) -> str:
    """Resolves for the host's Python and packages, and keeps constraints.txt's pins if it can."""
    (scratch / "tools.txt").write_text("\n".join(_TOOLS))
    resolved = Path(shutil.copy(ROOT / "constraints.txt", scratch))
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={_PYTHON}", f"--constraints={_HOST}"]
    command += [
        f"--python-platform=x86_64-manylinux_2_{_NEWEST_GLIBC}",
        f"--output-file={resolved}",
    ]
    subprocess.run([*command, ROOT / "pyproject.toml", scratch / "tools.txt"], check=True)
    return resolved.read_text()


def _download(pins: list[str], folder: Path) -> None:
    """pip matches a platform exactly, so each that the host can run is named."""
    platforms = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 16, -1)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
    command += ["--only-binary=:all:", f"--python-version={_PYTHON}", "--implementation=cp"]
    command += [f"--platform={name}_x86_64" for name in (*platforms, "manylinux2014")]
    subprocess.run([*command, *pins], check=True)


def _checkout() -> set[Path]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return {path for name in names if (path := ROOT / name).is_file()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "wheels")
    folder = parser.parse_args().folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        _download(to_take_along(_resolve(Path(scratch))), fresh := Path(scratch, "wheels"))
        for stale in folder.glob("*.whl"):  # Two versions of one package would stop the install.
            stale.unlink()
        shutil.copytree(fresh, folder, dirs_exist_ok=True)
    wheels = set(folder.glob("*.whl"))
    total = sum(path.stat().st_size for path in wheels | _checkout()) / 2**20
    print(f"{len(wheels)} wheels in {folder}: {total:.1f} MiB with the checkout, of {LIMIT_MIB}")
    if total >= LIMIT_MIB:
        largest = max(wheels, key=lambda path: path.stat().st_size)
        sys.exit(f"That is too much for the host. The largest wheel is {largest.name}")


if __name__ == "__main__":
    main()

"""Runs a model's Python under bubblewrap: no network, none of the user's files, and limits."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from groupmesh.errors import UserError

_SCRATCH_BYTES = 64 * 2**20
_LIMITED = """
import resource, runpy, site, sys
site.setquit()  # Programs call exit(), which Python leaves out with its site-packages.
sys.path.append("/packages")
for kind, limit in (
    (resource.RLIMIT_AS, {memory}), (resource.RLIMIT_FSIZE, {output}),
    (resource.RLIMIT_NPROC, 256), (resource.RLIMIT_CORE, 0),
):
    resource.setrlimit(kind, (limit, limit))
runpy.run_path("/program.py", run_name="__main__")
"""


class Sandbox:
    """Runs programs that can only read system libraries, the standard library and `packages`."""

    def __init__(self, memory_mb: int, packages: Iterable[str] = (), output_mb: int = 16) -> None:
        if not (bubblewrap := shutil.which("bwrap")):
            raise UserError("running a model's code needs bubblewrap: `apt install bubblewrap`")
        self._jail = [
            bubblewrap,
            "--unshare-all",
            "--die-with-parent",
            "--new-session",
            "--clearenv",
        ]
        self._jail += ["--cap-drop", "ALL", "--dev", "/dev", "--remount-ro", "/dev"]
        self._jail += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        for folder in ("/usr", "/lib", "/lib64", "/bin", os.path.realpath(sys.base_prefix)):
            self._jail += ["--ro-bind-try", folder, folder]
        for name, path in _installed(packages).items():
            self._jail += ["--ro-bind", str(path), f"/packages/{name}"]
        # Each of NumPy's threads would take address space.
        self._jail += ["--setenv", "OPENBLAS_NUM_THREADS", "1"]
        limited = _LIMITED.format(memory=memory_mb * 2**20, output=output_mb * 2**20)
        self._python = [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", limited]
        # Otherwise a broken sandbox would look like a model that is always wrong.
        if self.run("print('ready')", "", 30) != "ready\n":
            raise UserError("bubblewrap cannot start Python here. It needs user namespaces")

    def command(self, program: Path) -> list[str]:
        mounts = ["--ro-bind", str(program), "/program.py", "--remount-ro", "/"]
        return [*self._jail, *mounts, *self._python]

    def run(self, program: str, given: str | bytes, seconds: float) -> str | None:
        """Returns what the program printed, or None if it failed or ran out of time."""
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            source = Path(folder, "program.py")
            source.write_text(program, encoding="utf-8")
            try:
                subprocess.run(
                    self.command(source),
                    input=given.encode() if isinstance(given, str) else given,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    timeout=max(seconds, 0.001),
                    check=True,
                )
            except subprocess.SubprocessError:
                return None
            output.seek(0)
            return output.read().decode(errors="replace")


def _installed(packages: Iterable[str]) -> dict[str, Path]:
    """Returns the top-level files and folders of these packages and of all that they require."""
    found: dict[str, Path] = {}
    names = list(packages)
    for name in names:  # The list grows meanwhile.
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise UserError(f"the sandbox's package {name!r} is not installed") from None
        for top in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            found[top] = Path(str(package.locate_file(top)))
        for needed in map(Requirement, package.requires or []):
            is_needed = not needed.marker or needed.marker.evaluate({"extra": ""})
            if is_needed and needed.name not in names:
                names.append(needed.name)
    return found

"""Compiles a C file for this processor, and keeps the library in the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from groupmesh.errors import GroupmeshError, describe
from groupmesh.formats.storage import commit

_FLAGS = "-O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
_HEADERS = Path(__file__).parent
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}


class CompileError(GroupmeshError):
    """There is no C compiler with OpenMP, or it refused the source."""


def load_library(source: Path, signatures: Mapping[str, str], **defined: int) -> ctypes.CDLL:
    """A signature has a letter for each argument: `p` a pointer, `i` an int64, `d` a double."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split()]
    command += [f"-I{_HEADERS}", *(f"-D{k}={v}" for k, v in defined.items())]
    command += ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    try:
        library = _built(source, tuple(command))
    except (OSError, subprocess.SubprocessError) as error:
        raise CompileError(getattr(error, "stderr", None) or describe(error)) from error
    for name, letters in signatures.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in letters], None
    return library


@cache
def _built(source: Path, command: Sequence[str]) -> ctypes.CDLL:
    # These name the compiler's version and the processor's instructions, as a home may be shared.
    macros = _run(*command, "-E", "-dM", "-x", "c", os.devnull)
    files = [file.read_text() for file in (source, *sorted(_HEADERS.glob("*.h")))]
    key = hashlib.sha256(repr((_FLAGS, macros, files)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "groupmesh")
    kept = folder / f"{key}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="groupmesh-") as scratch:
        _run(*command, str(source), "-lm", "-o", str(built := Path(scratch, kept.name)))
        with suppress(OSError):  # A home that is read-only costs only time.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
                draft.write(built.read_bytes())
            commit(Path(draft.name), kept)
        return ctypes.CDLL(str(built))


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout

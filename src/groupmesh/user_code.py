"""Imports a user's Python file."""

import hashlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from groupmesh.errors import UserError, describe


@cache
def import_file(path: Path) -> ModuleType:
    """Runs the file once per process. It can import the modules that lie beside it."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{path}: no such Python file")
    # Last, so that a user's math.py or data.py shadows nothing that is installed.
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} cannot be imported: {locate(error, str(path))}") from error
    return module


def locate(error: BaseException, filename: str) -> str:
    """Describes an exception, with the last line of the user's file that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
    where = f" ({Path(filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + where

"""Imports a user's Python file."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from groupmesh.errors import UserError, describe, suggest
from groupmesh.verl_modules import stand_in_for_verl

_folders: list[str] = []


def _look_in(folder: Path) -> None:
    """After all that is installed, which a user's math.py must not shadow. But before the folders
    of earlier runs, whose modules of the same names are forgotten: they may be older versions."""
    stand_in_for_verl()
    earlier = [known for known in _folders if known != str(folder)]
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_theirs = any(
            file.startswith((f"{known}/{top}/", f"{known}/{top}.py")) for known in earlier
        )
        if is_theirs and ((folder / top).is_dir() or (folder / f"{top}.py").is_file()):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _folders]
    _folders[:] = [str(folder), *earlier] if str(folder) not in sys.path else earlier
    sys.path += _folders


@cache
def import_file(path: Path) -> ModuleType:
    """Runs the file once per process. It can import the modules that lie beside it."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{path}: no such Python file")
    _look_in(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} cannot be imported: {locate(error, str(path))}") from error
    return module


def import_target(target: str, folder: Path) -> Any:
    """From `file.py:name`, `package.module:name` or `package.module.name`, looking in `folder`."""
    source, _, name = target.rpartition(":" if ":" in target else ".")
    beside = folder / f"{source}.py"
    if source.endswith(".py") or beside.is_file():
        module = import_file((folder / source if source.endswith(".py") else beside).absolute())
    else:
        _look_in(folder.absolute())
        try:
            module = importlib.import_module(source)
        except (Exception, SystemExit) as error:
            raise UserError(f"{target} cannot be imported: {describe(error)}") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"{source} has no {name!r}. {suggest(name, defined)}")
    return getattr(module, name)


def locate(error: BaseException, filename: str) -> str:
    """Describes an exception, with the last line of the user's file that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
    where = f" ({Path(filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + where

"""A config in the making, which remembers the overrides behind each of its keys."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from groupmesh.config import Config
from groupmesh.config.section import as_list, first_problem
from groupmesh.errors import UserError
from groupmesh.formats.text_files import WrittenFloat
from groupmesh.verl.importing.keys import current_name
from groupmesh.verl.importing.overrides import Override, Verdict

PLACEHOLDER = "FILL-IN"
# Each with what stands in for it. A reward that was lost must not become the default one.
_REQUIRED = {
    **dict.fromkeys(("model", "output_dir", "data.train"), PLACEHOLDER),
    "reward": f"{PLACEHOLDER}.py",
}
_REFERENCE = re.compile(r"\$\{([^}]*)\}")


def as_text(value: Any) -> str:
    return value.text if isinstance(value, WrittenFloat) else str(value)


def as_paths(value: Any) -> list[Any]:
    return [p.removeprefix("file://") if isinstance(p, str) else p for p in as_list(value)]


class Draft:
    def __init__(self, overrides: Sequence[Override], remarks: Sequence[str] = ()) -> None:
        self.remarks = list(remarks)
        self._given: dict[str, Override] = {}
        self._settings: dict[str, tuple[Any, list[Override]]] = {}
        #: The keys that the script sets to something that could not be worked out.
        self.unread: set[str] = set()
        for override in overrides:
            earlier = self._given.pop(key := current_name(override.key), None)
            if earlier:
                earlier.judge("unnecessary", f"replaced by {override.where}")
            if not override.verdict:
                self._given[key] = override
            elif override.verdict == "unsupported":
                self.unread.add(key)
        for key, override in list(self._given.items()):
            if not self._resolve(override):
                del self._given[key]
                self.unread.add(key)
                override.judge("unsupported", "it refers to a key that the script does not set")
        self.unread -= self._given.keys()

    def get(self, key: str, default: Any = None) -> Any:
        value = self._given[key].value if key in self._given else None
        return default if value is None else value

    def count(self, key: str, default: int = 0) -> int:
        """Returns a count, with verl's -1 as 0. A non-integer is reported, and counts as unset."""
        if type(value := self.get(key, default)) is int:
            return max(value, 0)
        self.judge("unsupported", f"expected a whole number, not {value!r}", key)
        return default

    def under(self, prefix: str) -> list[str]:
        return [key for key in self._given if key.startswith(f"{prefix}.")]

    def judge(self, verdict: Verdict, reason: str, *keys: str) -> None:
        """Gives the verdict to each of the keys that has none yet."""
        for key in keys:
            if key in self._given and not self._given[key].verdict:
                self._given[key].judge(verdict, reason)

    def set(self, target: str, value: Any, *keys: str, remark: str = "") -> None:
        self.judge("mapped", f"{target}. {remark}" if remark else target, *keys)
        self._settings[target] = value, [self._given[key] for key in keys if key in self._given]

    def copy(self, key: str, target: str, default: Any = None) -> None:
        """Copies a key's value to `target`. `default` is verl's, for where ours differs."""
        if (value := self.get(key, default)) is not None:
            self.set(target, value, key)
        if key in self.unread and target not in _REQUIRED:
            self.remarks.append(f"Set {target}, which lacks the script's value for {key}")

    def copy_paths(self, key: str, target: str) -> None:
        """Copies paths without `file://`, and refuses other URLs, which would pass for paths."""
        paths = as_paths(value := self.get(key))
        if any("://" in as_text(path) for path in paths):
            self.judge("unsupported", f"copy it to this machine, and give that as {target}", key)
        elif value is None:
            self.copy(key, target)
        else:
            self.set(target, paths if isinstance(value, list) else paths[0], key)

    def finish(self) -> dict[str, Any]:
        """Returns settings that load. What the config refuses is dropped, and reported."""
        while True:
            for target, placeholder in _REQUIRED.items():
                if target not in self._settings:
                    self._settings[target] = placeholder, []
                    self.remarks.append(f"Fill in {target}")
            try:
                Config.model_validate(settings := self._nested())
                return {key: settings[key] for key in Config.model_fields if key in settings}
            except ValidationError as error:
                self._give_way(*first_problem(error))

    def _nested(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for target, (value, _) in self._settings.items():
            *parents, last = target.split(".")
            node = settings
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = value
        return settings

    def _give_way(self, key: str, problem: str) -> None:
        verdict: Verdict = "unnecessary" if "would be ignored" in problem else "unsupported"
        faulty = [
            t for t in self._settings if f"{key}.".startswith(f"{t}.") or t.startswith(f"{key}.")
        ]
        if not faulty:
            raise UserError(f"no config can hold these settings. {key}: {problem}")
        for target in faulty:
            for source in self._settings.pop(target)[1]:
                source.judge(verdict, f"{key} {problem}")

    def _resolve(self, override: Override) -> bool:
        """Expands Hydra's `${other.key}` in the value, and returns whether that succeeded."""
        for _ in range(8):
            if not isinstance(text := override.value, str) or not _REFERENCE.search(text):
                return True
            with suppress(KeyError):
                if whole := _REFERENCE.fullmatch(text):
                    override.value = self._given[whole[1]].value
                elif len(text) < 4096:
                    override.value = _REFERENCE.sub(
                        lambda m: as_text(self._given[m[1]].value), text
                    )
        return False

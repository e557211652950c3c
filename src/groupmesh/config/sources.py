"""The entries of `data.train` and `data.eval`."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, model_validator

from groupmesh.config.section import (
    Count,
    CountOrZero,
    FilePath,
    KeyProblem,
    ModelName,
    Positive,
    Section,
    Text,
    as_list,
    in_file,
)

SEEDS, REASONING_GYM = "seeds", "reasoning_gym"
#: In a prompt, it stands for an environment's first observation.
OBSERVATION = "{observation}"
# The first seed and the number of rows, for each split.
_USUAL = {"train": (0, 4096), "eval": (10**9, 128)}


class _Named(Section):
    name: Text | None = None
    """The `data_source` of its rows that have none. Metrics and evaluation report each by itself.
    Unset: none, but a generator's own name, or with weights or a curriculum the file's."""
    weight: Positive | None = None
    """Its share of the slots, relative to the others'. Unset: 1 if another has a weight, or else
    each row is as likely as any."""


class FileSet(_Named):
    path: FilePath
    """A file, a folder of shards or a glob."""


class HubDataset(_Named):
    dataset: ModelName
    """A Hugging Face dataset's name or folder."""
    subset: Text | None = None
    """Its configuration, if it has several."""
    split: Text = "train"
    """The split to read."""


class Generated(_Named):
    generator: Text
    """`reasoning_gym:TASK`, `file.py:function`, or `seeds` for an `environment`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The task's settings, the function's further arguments, or columns for each seed."""
    levels: list[dict[str, Any]] = Field(default_factory=list)
    """Further options for each of several sources, which are numbered from 1."""
    size: Annotated[Count, Field(le=10**7)] | None = None
    """How many rows to make. Unset: 4,096, and 128 in `data.eval`."""
    start: CountOrZero | None = None
    """The first row's seed. Unset: 0, and a billion in `data.eval`."""

    @property
    def is_reasoning_gym(self) -> bool:
        return self.generator.startswith(f"{REASONING_GYM}:")

    @model_validator(mode="after")
    def _resolve(self, info: ValidationInfo) -> Self:
        if function := in_file(self.generator, info):
            self.generator = function
        elif self.generator != SEEDS and not self.is_reasoning_gym:
            raise KeyProblem("generator", "should be reasoning_gym:TASK, file.py:function or seeds")
        for key in {"seed", "size"} if self.is_reasoning_gym else {"seed"}:
            if any(key in options for options in (self.options, *self.levels)):
                raise KeyProblem(f"options.{key}", "is set by `start` and `size`")
        return self


AnySource = str | FileSet | HubDataset | Generated


def _source_kind(given: Any) -> str:
    keys = given if isinstance(given, dict) else getattr(type(given), "model_fields", None)
    if keys is None:
        return "<file>"
    return "<hub>" if "dataset" in keys else "<generated>" if "generator" in keys else "<set>"


Source = Annotated[
    Annotated[FilePath, Tag("<file>")]
    | Annotated[FileSet, Tag("<set>")]
    | Annotated[HubDataset, Tag("<hub>")]
    | Annotated[Generated, Tag("<generated>")],
    Discriminator(_source_kind),
]
Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(as_list)]


def settled(split: str, given: list[AnySource], all_named: bool) -> list[AnySource]:
    """Fills in names, seeds and sizes, and makes a source of each level. Doing it again changes
    nothing."""
    taken, sources = {getattr(source, "name", None) for source in given}, list[AnySource]()
    for number, source in enumerate(given):
        source = FileSet(path=source) if isinstance(source, str) and all_named else source
        if isinstance(source, str):
            sources.append(source)
            continue
        if source.weight and split == "eval":
            raise KeyProblem(f"eval.{number}.weight", "would be ignored: every row is evaluated")
        if not source.name and (all_named or isinstance(source, Generated)):
            name = _own_name(source)
            source.name = f"{name}-{number}" if name in taken else name
            taken.add(source.name)
        sources += _levels(split, source) if isinstance(source, Generated) else [source]
    return sources


def _own_name(source: FileSet | HubDataset | Generated) -> str:
    if isinstance(source, Generated):
        return source.generator.rpartition(":")[2]
    path = Path(source.path if isinstance(source, FileSet) else source.dataset)
    return re.split(r"[.*?\[]", path.name)[0].strip("-_") or path.parent.name or "rows"


def _levels(split: str, source: Generated) -> list[Generated]:
    start, size = _USUAL[split]
    source.start, source.size = start if source.start is None else source.start, source.size or size
    changes = (
        {"name": f"{source.name}-{number}", "options": source.options | level, "levels": []}
        for number, level in enumerate(source.levels, 1)
    )
    return [source.model_copy(update=change) for change in changes] or [source]

"""Compares a run with the config that resumes it: what changes, and what may not."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from groupmesh.config import Config
from groupmesh.config.data import Data
from groupmesh.errors import UserError
from groupmesh.formats.storage import sha256
from groupmesh.runs.directory import Change, RunDescription

# These do not alter what a step learns, so a change to them is not recorded.
_OPERATIONAL: dict[str, Any] = {
    **dict.fromkeys(("output_dir", "scoring", "eval", "engine", "recovery", "external"), True),
    **dict.fromkeys(("episodes_mb", "trackers"), True),
    # The rows are compared by digest, so their files may move.
    "data": set(Data.model_fields) - {"system_prompt", "overlong", "curriculum"},
    "rollout": {"workers"},
    "plan_execute": {"review"},
    "trainer": {
        "steps",
        "processes",
        "min_nodes",
        "max_nodes",
        "shard",
        "shared",
        "shard_size",
        "tensor_parallel",
        "expert_parallel",
        "checkpoint_every",
        "keep_checkpoints",
        "micro_batch_size",
        "micro_batch_tokens",
        "gradient_checkpointing",
        "max_failed_share",
    },
}
# A checkpoint's tensors depend on these, or else the slots of a step and the rows in them do.
_FIXED = (
    "model",
    "model_revision",
    "start_from",
    "chat_template",
    "seed",
    "trainer.lora",
    "vision.family",
    "vision.train_tower",
    "rollout.prompts_per_step",
)
ROWS, _CODE = "data.train", "code."


def differences(old: RunDescription, new: RunDescription) -> Change:
    """Returns every change that alters what a step learns."""
    found = dict(_differences("", settings_of(old.config), settings_of(new.config)))
    if old.dataset_digest != new.dataset_digest:
        found[ROWS] = {"from": old.dataset_digest, "to": new.dataset_digest}
    for name in sorted(old.code.keys() & new.code.keys()):
        found |= dict(_differences(_CODE + name, old.code[name], new.code[name]))
    return found


def flat_settings(run: RunDescription) -> dict[str, Any]:
    """Returns every setting by its dotted key, with the digests of the rows and the code."""
    nested = run.config.model_dump(mode="json", exclude={"output_dir"})
    digests = {_CODE + name: digest for name, digest in run.code.items()}
    return dict(_leaves("", nested)) | {f"{ROWS} (rows)": run.dataset_digest[:16]} | digests


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}".lstrip("."), inner)
    else:
        yield key, value


def fixed_part(change: Change) -> Change:
    """Returns the part of a change that a run cannot take."""
    prefixes = tuple(f"{key}." for key in _FIXED)
    return {key: values for key, values in change.items() if f"{key}.".startswith(prefixes)}


def is_only_code(change: Change) -> bool:
    return all(key.startswith(_CODE) for key in change)


def in_words(change: Change) -> str:
    def sentence(key: str, values: dict[str, Any]) -> str:
        if key == ROWS:
            return "data.train has other rows (its files or weights changed, or read differently)"
        if key.startswith(_CODE):
            return f"{key.removeprefix(_CODE)} has been edited"
        return f"{key} was {values['from']!r:.100} and is now {values['to']!r:.100}"

    return "; ".join(sentence(*item) for item in change.items())


def model_change(old: Config, new: Config) -> Change:
    """Returns why the old config's checkpoints cannot be evaluated under the new one."""
    keys = {"model", "model_revision"}
    return dict(_differences("", old.model_dump(include=keys), new.model_dump(include=keys)))


def refusal(run: Path, step: int, change: Change, old: Config, new: Config) -> UserError:
    """Says how to get what a fixed key's change asks for, from the run's checkpoint at `step`."""
    is_local, reference = run.is_absolute(), f"{run}@{step}"
    place = f"output_dir={_unused(run)}" if is_local else f"--name {run.name}-2"
    advice = f"begin a new run with {place}"
    if step and "start_from" not in change:
        line = f"start_from={reference} {place}"
        advice = f"go on from its weights in a new run: {line}"
        if model_change(old, new):
            advice = f"begin a new run with {place}. If the weights fit the new model: {line}"
        elif not _holds(new, old):
            advice = (
                f"merge its weights with `groupmesh export {reference} DIR`, and begin a new run "
                f"with model=DIR {place}. The line start_from={reference} takes only an adapter "
                "with at least the old one's rank and targets, or `trainer.lora: null`"
            )
    return UserError(
        f"{run} holds a run with another config: {in_words(change)}. A resume cannot change "
        f"that. Undo the change, or {advice}"
    )


def settings_of(config: Config) -> dict[str, Any]:
    """Returns the keys that alter what a step learns. Code goes by its file's name, so that a
    project can move."""
    settings = config.model_dump(mode="json", exclude=_OPERATIONAL)
    settings["reward"] = [term | {"name": Path(term["name"]).name} for term in settings["reward"]]
    settings["algorithm"]["plugins"] = [Path(file).name for file in config.algorithm.plugins]
    settings["rollout"]["agents"] = [Path(file).name for file in config.rollout.agents]
    settings["vision"]["family"] = config.vision.family and Path(config.vision.family).name
    if config.environment:
        environment = settings["environment"]
        options = {k: v for k, v in environment["options"].items() if k not in ("url", "python")}
        is_own = ".py:" in environment["name"]
        settings["environment"] = {
            "name": Path(environment["name"]).name,
            "options": environment["options"] if is_own else options,  # A server may move.
        }
    for entry in settings["tools"]:
        entry["name"] = Path(entry["name"]).name
        if entry["name"] == "mcp":
            entry["options"] = entry["options"]["only"]  # A server may move.
    return settings


def code_digests(config: Config, within: Path | None = None) -> dict[str, str]:
    """Hashes the files of code that the config names, but none that lies outside `within`."""
    names = [entry.name for entry in config.reward] + [entry.name for entry in config.tools]
    names += [config.environment.name] if config.environment else []
    digests: dict[str, str] = {}
    for name in (*names, *config.rollout.agents, *config.algorithm.plugins):
        file = Path(name.rpartition(".py:")[0] + ".py" if ".py:" in name else name)
        with suppress(OSError, ValueError):  # Whoever imports it will say what is wrong.
            is_ours = file.is_absolute() and file.resolve().is_relative_to(within or "/")
            if is_ours and file.is_file():
                digests[file.name] = digests.get(file.name, "") + sha256(file)[:16]
    return digests


def _holds(new: Config, old: Config) -> bool:
    """Tells if what the new config trains can start from the old one's weights."""
    ours, theirs = new.trainer.lora, old.trainer.lora
    if not ours or not theirs:
        return not ours
    covers = not ours.targets or bool(theirs.targets and {*theirs.targets} <= {*ours.targets})
    return covers and ours.rank >= theirs.rank


def _unused(run: Path) -> Path:
    names = (run.with_name(f"{run.name}-{number}") for number in range(2, 2**31))
    return next(name for name in names if not name.exists())


def _differences(key: str, old: Any, new: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield key, {"from": old, "to": new}

"""Checks of the data and the model that come before any weights load."""

import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

from groupmesh.agents.demonstrations import Demonstrations, length_of
from groupmesh.config import Config
from groupmesh.config.vision import Vision
from groupmesh.data.rows import Row, read_rows, to_prompt
from groupmesh.data.snapshot import drop_rows, read_snapshot
from groupmesh.errors import UserError, suggest
from groupmesh.local.mesh import Mesh
from groupmesh.media.marks import PLACEHOLDER, marks_in
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model, model_limits, pinned_revision, stored_quantization
from groupmesh.protocol.messages import Messages
from groupmesh.runs.copying import Sources, held_out_from, purpose_of, split_of
from groupmesh.runs.directory import RunDirectory
from groupmesh.vision.catalogue import TEXT_ONLY
from groupmesh.vision.processor import MediaProcessor

log = logging.getLogger(__name__)
_BATCH_ROWS = 1024


class _BadRow(Exception):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def check_trainable(config: Config) -> None:
    for tracker in config.trackers:
        if not find_spec(package := tracker.name.replace("tensorboard", "tensorboardX")):
            raise UserError(f"trackers: {tracker.name} needs `pip install {package}`")
    if config.engine.kind == "openai":
        raise UserError(
            "engine.kind: training cannot use a chat server. It returns text and not the token ids "
            "that were sampled, which encoding the text again would get wrong, and it cannot load "
            "new weights. It serves `eval`, `solve` and judges. For a vLLM server, use kind: vllm"
        )


def check_quantization(config: Config, folder: Path, engine: str) -> None:
    trainer = config.trainer
    stored = stored_quantization(folder, nf4=bool(trainer.quantization))
    if stored and not trainer.lora and engine == "vllm":
        raise UserError(
            f"trainer.lora: vLLM keeps this model in {stored}, and so cannot load all its weights "
            "anew. Train an adapter, or set engine.kind to builtin"
        )
    if trainer.quantization and not find_spec("bitsandbytes"):
        raise UserError("trainer.quantization: it needs `pip install bitsandbytes`")


def pin_model(config: Config) -> Path:
    """Fetches all but the weights, and puts the hub's commit in the config."""
    folder = locate_model(config.model, config.model_revision, weights=False)
    config.model_revision = pinned_revision(config.model, folder)
    return folder


def keep_revision(config: Config, trained: Config) -> None:
    """Gives a config that names no revision the one that its run began with."""
    if config.model_revision:
        pin_model(config)
    config.model_revision = config.model_revision or trained.model_revision


def check_model(
    config: Config, snapshots: Mapping[Path, Sources], mesh: Mesh, media: Path | None = None
) -> ChatFormat | None:
    """Starts the agents, checks that each prompt has one and fits, and then fetches the weights.
    For training it leaves those, since the run may yet be found too large.

    Returns the model's chat format, unless a chat server keeps that to itself.
    """
    if config.engine.kind == "openai":  # Its tokenizer is not ours to know.
        mesh.start_agents(config)
        mesh.wait_for("agent_loop")
        return None
    keep_torch_out()
    folder = pin_model(config)
    mesh.start_agents(config)
    media = media or RunDirectory(Path(config.output_dir)).media
    chat = ChatFormat.of(folder, config, MediaProcessor.of(folder, config.vision, media))
    if config.vision != Vision() and not chat.media_processor:
        raise UserError(f"vision: would be ignored, because {TEXT_ONLY}")
    if chat.raw and not config.chat_template:
        log.warning("%s has no chat template, so prompts are used as raw text", config.model)
    context = model_limits(folder).context
    agents = mesh.agents()
    agents[""] = agents[config.rollout.agent or ""]
    for snapshot, sources in snapshots.items():
        purpose = purpose_of(config, split_of(sources, config))
        places = _places(sources, config)
        limit, reason = config.rollout.prompt_length, "rollout.prompt_length"
        remedy = "Raise the limit"
        if context and context <= limit:
            limit, reason = context - 1, "the model's context"
        try:
            if purpose == "targets":
                limit, reason, remedy = context or 2**31, "the model's context", "Shorten them"
                overlong, total = _overlong_targets(snapshot, chat, config, limit - agents[""])
            else:
                overlong, total = _overlong(snapshot, chat, limit, agents)
        except _BadRow as error:
            raise UserError(
                f"{next(itertools.islice(places, error.position, None))}: {error}"
            ) from None
        if not overlong:
            continue
        named = (f"{where} ({overlong[i]})" for i, where in enumerate(places) if i in overlong)
        report = (
            f"{len(overlong)} of {total} prompts have more tokens than {reason} allows ({limit}): "
            + "; ".join(itertools.islice(named, min(len(overlong), 3)))
        )
        if config.data.overlong == "error" or len(overlong) == total:
            raise UserError(f"{report}. {remedy}, or set data.overlong to skip")
        log.warning("%s. They are skipped", report)
        drop_rows(snapshot, overlong)
    if not config.engine.urls and not mesh.has_queues:
        locate_model(config.model, config.model_revision)
    return chat


def _places(sources: Sources, config: Config) -> Iterator[str]:
    """Yields where each row came from. The sources are read again only if one is asked for."""
    purpose, held_out = (
        purpose_of(config, split_of(sources, config)),
        held_out_from(sources, config),
    )
    yield from (w for w, _ in read_rows(sources, config.data, purpose=purpose, held_out=held_out))


def _overlong(
    snapshot: Path, chat: ChatFormat, limit: int, agents: Mapping[str, int]
) -> tuple[dict[int, int], int]:
    """Returns the overlong prompts' lengths by position, and the number of rows.

    A token is at least a byte, so most rows are known to fit without being tokenized.
    """
    overhead: dict[tuple[str, ...], int] = {}
    overlong, total = {}, 0

    def doubtful() -> Iterator[tuple[int, Row]]:
        nonlocal total
        for total, row in enumerate(read_snapshot(snapshot), 1):
            messages = row["messages"]
            if (agent := row.get("agent", "")) not in agents:
                advice = suggest(agent, agents.keys() - {""})
                needs = ", or needs `tools`" if agent in ("tool", "tool_agent") else ""
                raise UserError(
                    f"row {row['id']}: agent_name {agent!r} is unknown{needs}. {advice}"
                )
            if (length := _illustrated_length(total - 1, messages, chat)) is not None:
                if length + agents[agent] > limit:
                    overlong[total - 1] = length + agents[agent]
                continue
            roles = tuple(message["role"] for message in messages)
            if roles not in overhead:
                try:
                    overhead[roles] = len(chat.encode([{"role": r, "content": "."} for r in roles]))
                except UserError as error:
                    raise UserError(f"row {row['id']}, with roles {roles}: {error}") from None
            size = sum(len(message["content"].encode()) for message in messages)
            if size + overhead[roles] + agents[agent] > limit or any(
                len(message) > 2 for message in messages
            ):
                yield total - 1, row

    rows = doubtful()
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        encoded = chat.encode_many([row["messages"] for _, row in batch])
        for (position, row), ids in zip(batch, encoded, strict=True):
            if (length := len(ids) + agents[row.get("agent", "")]) > limit:
                overlong[position] = length
    return overlong, total


def _overlong_targets(
    snapshot: Path, chat: ChatFormat, config: Config, limit: int
) -> tuple[dict[int, int], int]:
    """Does the same for supervised rows, and refuses one that makes no sequence. It tokenizes the
    first row of each shape, and those that may be too long or hold a special token."""
    demonstrations, shapes = Demonstrations(chat, config.tool_calls), set()
    overlong, total = {}, 0
    for total, row in enumerate(read_snapshot(snapshot), 1):
        whole = [*row["messages"], *row.get("target", ())]
        shape = tuple((message["role"], len(message)) for message in whole)
        text = json.dumps([whole, row.get("columns", {}).get("tools")], ensure_ascii=False)
        is_plain = chat.without_special(text) == text and not marks_in(text)
        if shape not in shapes or not is_plain or 2 * len(text.encode()) > limit:
            shapes.add(shape)
            try:
                if (length := length_of(demonstrations.of(to_prompt(row)))) > limit:
                    overlong[total - 1] = length
            except UserError as error:
                raise _BadRow(total - 1, str(error)) from None
    return overlong, total


def _illustrated_length(position: int, messages: Messages, chat: ChatFormat) -> int | None:
    """Returns the length of a prompt with media, or None for one that is only text."""
    if "<" not in (text := "".join([message["content"] for message in messages])):
        return None
    if chat.media_processor and (left := PLACEHOLDER.search(text)):
        raise _BadRow(position, f"the prompt has {left[0]}, and the row no {left[1]} for it")
    try:
        return len(chat.context(messages).token_ids) if marks_in(text) else None
    except UserError as error:
        raise _BadRow(position, str(error)) from None

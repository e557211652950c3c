"""What the page is sent about one prompt's episodes, of a training step or of an evaluation."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from groupmesh.errors import UserError
from groupmesh.media.marks import marks_in, shortened
from groupmesh.models.chat import keep_torch_out
from groupmesh.models.files import locate_model
from groupmesh.models.spelling import Spelling
from groupmesh.protocol.messages import from_messages
from groupmesh.protocol.narration import narrate
from groupmesh.protocol.prompts import ground_truth
from groupmesh.protocol.trajectories import sampled_segments
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import PLAIN_COLUMNS, read_step, step_file
from groupmesh.runs.eval_episodes import by_prompt
from groupmesh.runs.records import Line
from groupmesh.ui.sources import Source
from groupmesh.ui.thumbnails import thumbnails
from groupmesh.v1.types_pb2 import Message, Prompt, Segment, Trajectory
from groupmesh.vision.patches import VisualInput

# A teacher that finds a token this many nats less likely than its sampler did disagrees with it.
_DISAGREEMENT = 1.0


def training_group(source: Source, run: str, step: int, key: str = "") -> dict[str, Any]:
    """Shows the group whose slot is `key`, or with no key the step's first."""
    directory = source.directory(run)
    config = directory.read().config
    source.file(run, step_file(directory.episodes, step))
    groups: dict[str, list[Line]] = {}
    for row in read_step(directory.episodes, step, whole=True):
        groups.setdefault(str(row["slot"]), []).append(row)
    if not (view := _chosen(groups, key))["episodes"]:
        return view
    group = view["episodes"]
    chat = _tokenizer(config.model, config.model_revision)
    prompt = Prompt.FromString(group[0]["prompt_pb"])
    trajectories = [Trajectory.FromString(row["trajectory_pb"]) for row in group]
    given = [mark for message in prompt.messages for mark in marks_in(message.content)]
    segments = (s for t in trajectories for sequence in t.sequences for s in sequence.segments)
    shown = (VisualInput.of(media).mark for segment in segments for media in segment.media)
    return view | {
        "media": [mark.digest for mark in given],
        "thumbnails": thumbnails([*given, *shown], partial(source.media, run)),
        "earlier": _turns(prompt.messages[:-1]),
        "ground_truth": ground_truth(prompt),
        "trace_id": group[0]["trace_id"],
        "episodes": [_episode(*pair, chat) for pair in zip(group, trajectories, strict=True)],
    }


def evaluation_group(
    source: Source, run: str, evaluation: str, key: str = "", data_source: str = ""
) -> dict[str, Any]:
    groups = by_prompt(evaluation_file(source, run, source.directory(run), evaluation))
    view = _chosen(
        {k: g for k, g in groups.items() if data_source in ("", g[0]["data_source"])}, key
    )
    return view | {"episodes": [line | {"row": None} for line in view["episodes"]]}


def evaluation_file(source: Source, run: str, directory: RunDirectory, evaluation: str) -> Path:
    if not re.fullmatch("[0-9]{1,20}-[0-9a-f]{1,64}", evaluation):
        raise UserError(f"there is no evaluation {evaluation!r:.80}")
    return source.file(run, directory.eval_episodes / f"{evaluation}.jsonl")


def mean_reward(group: Sequence[Line]) -> float | None:
    rewards = [line["reward"] for line in group if line["reward"] is not None]
    return fmean(rewards) if rewards else None


def _chosen(groups: dict[str, list[Line]], key: str) -> dict[str, Any]:
    listed = [
        {"key": name, "prompt": shortened(group[0]["prompt"])[:80], "reward": mean_reward(group)}
        for name, group in groups.items()
    ]
    key = key or next(iter(groups), "")
    if not (group := groups.get(key)):
        return {"groups": listed, "episodes": []}
    first = {name: group[0][name] for name in ("prompt_id", "data_source")}
    prompt = shortened(group[0]["prompt"])
    return {"groups": listed, "key": key, "prompt": prompt, "episodes": group, **first}


def _episode(row: Line, trajectory: Trajectory, chat: Spelling | None) -> dict[str, Any]:
    kinds = {event.WhichOneof("kind") for event in trajectory.events}
    # A plan's attempts say all that its calls of tools do.
    events = (
        e for e in trajectory.events if "step_attempted" not in kinds or not e.HasField("tool_use")
    )
    gaps = [gap for segment in sampled_segments(trajectory) for gap in _teacher_gaps(segment)]
    return {key: row[key] for key in PLAIN_COLUMNS} | {
        "teacher_kl": fmean(gaps) if gaps else None,
        "events": [
            {"kind": event.WhichOneof("kind"), "text": shortened(narrate(event))}
            for event in events
        ],
        "messages": [] if chat else _turns(trajectory.messages),
        "transcript": trajectory.transcript if not chat and trajectory.turns > 1 else None,
        "sequences": [
            [span for segment in sequence.segments for span in _spans(segment, chat)]
            for sequence in trajectory.sequences
            if chat
        ],
    }


def _turns(messages: Sequence[Message]) -> list[dict[str, str]]:
    def text(message: dict[str, Any]) -> str:
        calls = (call.get("function", {}) for call in message.get("tool_calls") or ())
        lines = (f"{call.get('name')}({call.get('arguments')})" for call in calls)
        return shortened("\n".join(filter(None, [message["content"], *lines])))

    return [{"role": message["role"], "text": text(message)} for message in from_messages(messages)]


def _teacher_gaps(segment: Segment) -> list[float]:
    sampled = segment.sampled
    return [
        own - theirs
        for own, theirs in zip(sampled.logprobs, sampled.teacher_logprobs, strict=False)
    ]


def _spans(segment: Segment, chat: Spelling) -> Iterator[dict[str, Any]]:
    """Yields a segment whole, or cut around the tokens that a teacher disagrees with."""
    span = {
        "media": [media.digest for media in segment.media],
        "trained": segment.HasField("sampled"),
    }
    if not (gaps := _teacher_gaps(segment)):
        text = chat.decode(_without_repeats(segment), special=True)
        yield span | {"text": text, "tokens": len(segment.token_ids)}
        return
    ids, start, is_disputed = segment.token_ids, 0, [gap > _DISAGREEMENT for gap in gaps]
    for end in range(1, len(gaps) + 1):
        is_last = end == len(gaps)
        if is_last or is_disputed[end] != is_disputed[end - 1]:
            # A token's text depends on the one before it, and may be part of a character.
            before = chat.decode(ids[max(start - 4, 0) : start], special=True)
            text = chat.decode(ids[max(start - 4, 0) : end], special=True)[len(before) :]
            if is_last or not text.endswith("\ufffd"):
                gap = max(gaps[start:end]) if any(is_disputed[start:end]) else None
                yield span | {"text": text, "tokens": end - start, "teacher_gap": gap}
                start = end


def _without_repeats(segment: Segment) -> list[int]:
    """Returns the token ids with each run of an image's placeholders shortened to one."""
    ids = segment.token_ids
    placeholders = {ids[media.start] for media in segment.media}
    return [t for n, t in enumerate(ids) if not (n and t in placeholders and t == ids[n - 1])]


@lru_cache(maxsize=8)
def _tokenizer(model: str, revision: str | None) -> Spelling | None:
    """Loads the tokenizer, or returns None. The page then shows messages and no tokens."""
    keep_torch_out()
    try:
        return Spelling(locate_model(model, revision, weights=False))
    except UserError:
        return None

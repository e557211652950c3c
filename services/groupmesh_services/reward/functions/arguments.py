"""Builds the values that verl and TRL give to a reward function."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.models.files import locate_model
from groupmesh.protocol.messages import from_messages
from groupmesh.protocol.narration import word
from groupmesh.protocol.prompts import columns_of, ground_truth
from groupmesh.protocol.trajectories import sampled_segments, tool_uses
from groupmesh.v1.events_pb2 import ToolOutcome
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh_services.reward.scorers.scorer import RunFacts, after_thinking, reasoning_of


def verl_arguments(item: ScoreRequest) -> dict[str, Any]:
    """Returns verl's arguments. A row with no `extra_info` gives its columns instead."""
    columns = columns_of(item.prompt)
    extra = columns["extra_info"] if isinstance(columns.get("extra_info"), dict) else columns
    turns = sum(len(sequence.segments) for sequence in item.trajectory.sequences)
    return {
        "data_source": item.prompt.data_source,
        "solution_str": item.trajectory.transcript or item.trajectory.response,
        "ground_truth": ground_truth(item.prompt),
        "extra_info": extra | {"num_turns": turns, "rollout_reward_scores": {}} | _episode(item),
    }


def prompt_text(item: ScoreRequest) -> str:
    """Returns what the user said last."""
    messages = item.prompt.messages
    return next((message.content for message in reversed(messages) if message.role == "user"), "")


def trl_arguments(items: Sequence[ScoreRequest], form: str | None) -> dict[str, Any]:
    """Returns a list for each keyword. `form` is `text`, `messages`, or None for the row's own."""
    rows = []
    for item in items:
        trajectory = item.trajectory
        row = {"ground_truth": ground_truth(item.prompt)} | _episode(item) | columns_of(item.prompt)
        if form == "text" or (item.prompt.plain and not form):
            row |= {"prompts": prompt_text(item), "completions": trajectory.response}
        else:
            reply = [{"role": "assistant", "content": trajectory.response}]
            row["prompts"] = from_messages(item.prompt.messages)
            row["completions"] = from_messages(trajectory.messages) or reply
        rows.append(row)
    return {key: [row.get(key) for row in rows] for key in set().union(*rows)}


class NoTokenIds(Sequence[int]):
    """Stands for the token ids of a response that is only text. Reading it is an error.

    Most functions never read them, and so need no tokenizer.
    """

    #: It is noted, since the function may catch the error.
    was_read = False

    def __len__(self) -> int:
        self.was_read = True
        raise LookupError("there are no token ids")

    def __getitem__(self, index: Any) -> Any:
        return len(self)


def sampled_ids(item: ScoreRequest, otherwise: Callable[[str], Sequence[int]]) -> Sequence[int]:
    """Returns the tokens that the model sampled, or else what `otherwise` makes of its text."""
    if not item.trajectory.sequences:
        return otherwise(item.trajectory.response)
    return [token for segment in sampled_segments(item.trajectory) for token in segment.token_ids]


def encode(run: RunFacts, response: str) -> list[int]:
    if not run.model:
        raise UserError(
            "it reads `completion_ids`, and these responses are only text. Add model=NAME to "
            "encode them with that model's tokenizer, or give each row a `completion_ids` column"
        )
    return _chat_format(run.model, run.model_revision).encode_text(response)


@cache
def _chat_format(model: str, revision: str | None) -> ChatFormat:
    return ChatFormat(locate_model(model, revision, weights=False), "raw")


def _episode(item: ScoreRequest) -> dict[str, Any]:
    uses, response = tool_uses(item.trajectory), item.trajectory.response
    answer = after_thinking(response)
    calls = [
        {
            "name": use.name,
            "arguments": json.loads(use.arguments_json or "null"),
            "outcome": word(ToolOutcome, use.outcome),
            "output": use.output,
        }
        for use in uses
    ]
    return {
        "final_answer": answer.lstrip() if answer != response else response,
        "model_reasoning": reasoning_of(response),
        "tool_calls": calls,
        "tool_rewards": [use.reward for use in uses if use.HasField("reward")],
        "turn_scores": [],
        **json.loads(item.trajectory.info_json or "{}"),
    }

"""Shows one prompt as the model will see it, so that a wrong one is noticed before any step."""

import logging
import textwrap
from pathlib import Path

from groupmesh.agents.demonstrations import Demonstrations
from groupmesh.config import Config
from groupmesh.data.rows import Row, to_prompt
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.local.mesh import Mesh
from groupmesh.local.reward_check import check_reward
from groupmesh.models.chat import ChatFormat
from groupmesh.protocol.narration import shorten

log = logging.getLogger(__name__)
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 2000, 300


def preview(config: Config, snapshot: Path, chat: ChatFormat, mesh: Mesh, *, is_new: bool) -> None:
    """Shows the first row, and for a run that has trained nothing yet, checks the reward."""
    rows = IndexedSnapshot(snapshot)
    row = rows[0]
    tokens = mesh.agents().get(row.get("agent") or config.rollout.agent or "", 0)
    added = f", but for {tokens:,} tokens on its tools" if tokens else ""
    if config.algorithm.is_supervised:
        text = _with_targets(row, config, chat)
        log.info("Row %s%s. What is trained is in ⟦brackets⟧:\n%s", row["id"], added, _quoted(text))
        return
    if (row.get("agent") or config.rollout.agent) == "environment":
        added = ", but for what the environment shows it"
    text = chat.render(row["messages"])
    log.info("Row %s as the model sees it%s:\n%s", row["id"], added, _quoted(text))
    if config.uses_reward:
        truth = row["ground_truth"]
        answer = f"Its answer: {shorten(str(truth), _ANSWER_CHARACTERS)}"
        log.info("%s", "It has no answer" if truth is None else answer)
        if is_new:
            check_reward(config, rows, chat, mesh)


def _with_targets(row: Row, config: Config, chat: ChatFormat) -> str:
    segments = Demonstrations(chat, config.tool_calls).of(to_prompt(row)).sequences[-1].segments
    texts = ((chat.decode(s.token_ids, special=True), s.HasField("sampled")) for s in segments)
    return "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in texts)


def _quoted(text: str) -> str:
    text = shorten(text, _PROMPT_CHARACTERS)
    return textwrap.indent(text, "  | ", lambda line: True).removesuffix("\n")

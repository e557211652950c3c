"""Write an agent with messages. The framework keeps the tokens. See docs/agents.md."""

from groupmesh.agents.episode import Episode, Tools
from groupmesh.agents.loop import AgentLoop, register
from groupmesh.agents.outputs import EpisodeOutput, outputs, to_tensors
from groupmesh.agents.record import Generated, OutOfBudget, OverlongPrompt
from groupmesh.agents.replies import Reply, TokenLogprob
from groupmesh.agents.streaming import Delta
from groupmesh.tools.constraints import ToolChoice

__all__ = [
    "AgentLoop",
    "Delta",
    "Episode",
    "EpisodeOutput",
    "Generated",
    "OutOfBudget",
    "OverlongPrompt",
    "Reply",
    "TokenLogprob",
    "ToolChoice",
    "Tools",
    "outputs",
    "register",
    "to_tensors",
]

"""The names that verl's tools and agent loops import, so that they run here."""

from groupmesh.agents import register
from groupmesh.tools.verl_api import (
    BaseTool,
    OpenAIFunctionToolSchema,
    ToolResponse,
    rollout_trace_op,
)
from groupmesh.verl.agents import AgentLoopBase, AgentLoopOutput, TokenOutput, simple_timer

__all__ = [
    "AgentLoopBase",
    "AgentLoopOutput",
    "BaseTool",
    "OpenAIFunctionToolSchema",
    "TokenOutput",
    "ToolResponse",
    "register",
    "rollout_trace_op",
    "simple_timer",
]

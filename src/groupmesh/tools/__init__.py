"""Tools for agents: how calls are written, where tools come from, and how they are run."""

from groupmesh.tools.parsing import ParsedCalls, ToolCall, parse_tool_calls

__all__ = ["ParsedCalls", "ToolCall", "parse_tool_calls"]

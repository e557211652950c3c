"""Tells a reply's reasoning from its answer."""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"
#: So many of a prompt's last tokens hold a tag and the white space after it.
ENDING_TOKENS = 12
#: Whether the prompt has opened the reasoning, the reply may open it, or it has no place.
Thinking = Literal["opened", "possible", "none"]


def thinking_after(prompt_end: str, prefill: str, template_reasons: bool) -> Thinking:
    """Goes by how the prompt ends, and by no tag that one of its messages quotes."""
    ending = prompt_end.rstrip()
    if ending.endswith(OPEN) or prefill.rfind(OPEN) > prefill.rfind(CLOSE):
        return "opened"
    return "possible" if template_reasons and not (prefill or ending.endswith(CLOSE)) else "none"


def split_reasoning(text: str, thinking: Thinking) -> tuple[str | None, str]:
    """Returns the reasoning, if any, and the answer. A reply that ends while reasoning has none."""
    if thinking != "opened" and not text.lstrip().startswith(OPEN):
        return None, text
    reasoning, _, answer = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    return reasoning.strip(), answer.lstrip()

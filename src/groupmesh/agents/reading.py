"""Reads sampled tokens as a reply: its reasoning, its answer and its calls."""

import bisect
from collections.abc import Sequence
from itertools import repeat

from groupmesh.agents.record import Generated
from groupmesh.agents.replies import Question, Reply, TokenLogprob, as_message
from groupmesh.models.chat import ChatFormat
from groupmesh.models.reasoning import CLOSE, Thinking, split_reasoning
from groupmesh.protocol.sampling import IMPOSSIBLE
from groupmesh.tools.arguments import typed
from groupmesh.tools.parsing import ParsedCalls, ToolCall, parse_tool_calls


def is_closed(sample: Generated, chat: ChatFormat) -> bool:
    """Tells if the sample ends with a token that ends the turn."""
    return not sample.cut_off and sample.token_ids[-1] in chat.stop_ids


def read_reply(
    chat: ChatFormat,
    call_format: str,
    question: Question,
    thinking: Thinking,
    sample: Generated,
    prompt_tokens: int,
) -> Reply:
    ids = sample.token_ids[:-1] if is_closed(sample, chat) else sample.token_ids
    text, stopped_by = _before(chat.decode(sample.token_ids), question.stop)
    # Some tokenizers count the tags as special.
    marked, parsed = _before(chat.decode(ids, special=True), question.stop)[0], ParsedCalls([], "")
    reasoning, answer = split_reasoning(marked, thinking)
    if question.tools:
        parsed = parse_tool_calls(marked, call_format)
    if call_format == "qwen_xml":
        read = [typed(a, question.tools) if isinstance(a, ToolCall) else a for a in parsed.attempts]
        parsed = ParsedCalls(read, parsed.preamble)
    message = as_message(text, parsed, chat.without_special(parsed.preamble), question.turn)
    content = message["content"]
    if reasoning is not None:
        if "tool_calls" in message:
            answer = split_reasoning(parsed.preamble.rstrip(), thinking)[1]
        content = chat.without_special(answer).lstrip()
    return Reply(
        text,
        message,
        parsed,
        sample.cut_off,
        prompt_tokens,
        len(sample.token_ids),
        content=content,
        reasoning=chat.without_special(reasoning).strip() if reasoning else "",
        reasoning_tokens=_reasoning_length(chat, ids) if reasoning else 0,
        cached_tokens=sample.cached_tokens,
        stopped_by=stopped_by,
        logprobs=() if question.top_logprobs is None else _logprobs(chat, sample)[: len(ids)],
    )


def _before(text: str, stop: Sequence[str]) -> tuple[str, str | None]:
    """Returns the text before its first stop string, and that string."""
    first = min((string for string in stop if string in text), key=text.index, default=None)
    return text[: text.index(first)] if first else text, first


def _reasoning_length(chat: ChatFormat, ids: Sequence[int]) -> int:
    return bisect.bisect_left(
        range(len(ids)), True, key=lambda count: CLOSE in chat.decode(ids[:count], special=True)
    )


def _logprobs(chat: ChatFormat, sample: Generated) -> list[TokenLogprob]:
    tokenizer = chat.grammars.tokenizer

    def entry(token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> TokenLogprob:
        utf8 = tokenizer.decode_bytes([token]) if token < tokenizer.vocab_size else b""
        return TokenLogprob(utf8, logprob, [entry(*pair) for pair in top if pair[1] > IMPOSSIBLE])

    return list(map(entry, sample.token_ids, sample.logprobs, sample.top or repeat(())))

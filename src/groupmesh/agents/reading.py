"""Reads sampled tokens as a reply: its reasoning, its answer and its calls."""

import bisect
from collections.abc import Sequence
from itertools import repeat

from groupmesh.agents.record import Generated
from groupmesh.agents.replies import Question, Reply, TokenLogprob, as_message
from groupmesh.models.chat import ChatFormat
from groupmesh.models.reasoning import CLOSE, OPEN, Thinking, split_reasoning
from groupmesh.protocol.sampling import IMPOSSIBLE
from groupmesh.tools.arguments import typed
from groupmesh.tools.parsing import ParsedCalls, ToolCall, parse_tool_calls


def is_closed(sample: Generated, chat: ChatFormat) -> bool:
    """Tells if the sample ends with a token that ends the turn."""
    return not sample.cut_off and sample.token_ids[-1] in chat.stop_ids


def text_of_sample(chat: ChatFormat, sample: Generated, thinking: Thinking) -> str:
    """Reasoning that was cut off gets the tag that the prompt held, or it would pass for an
    answer."""
    text = chat.decode_reply(sample.token_ids)
    is_open = thinking == "opened" and sample.cut_off and CLOSE not in text
    return OPEN + text if is_open and not text.lstrip().startswith(OPEN) else text


def read_reply(
    chat: ChatFormat,
    call_format: str,
    question: Question,
    thinking: Thinking,
    sample: Generated,
    prompt_tokens: int,
) -> Reply:
    ids = sample.token_ids[:-1] if is_closed(sample, chat) else sample.token_ids
    text, stopped_by = _before(text_of_sample(chat, sample, thinking), question.stop)
    # Some tokenizers count the tags as special.
    marked, parsed = (
        _before(chat.decode_reply(ids, special=True), question.stop)[0],
        ParsedCalls([], ""),
    )
    reasoning, answer = split_reasoning(marked, thinking)
    if question.tools and not (sample.cut_off and reasoning is not None and CLOSE not in marked):
        parsed = parse_tool_calls(marked, call_format)
    if call_format == "qwen_xml":
        read = [typed(a, question.tools) if isinstance(a, ToolCall) else a for a in parsed.attempts]
        parsed = ParsedCalls(read, parsed.preamble)
    message = as_message(text, parsed, chat.readable(parsed.preamble), question.turn)
    content = message["content"]
    if reasoning is not None:
        if "tool_calls" in message:
            answer = split_reasoning(parsed.preamble.rstrip(), thinking)[1]
        content = chat.readable(answer).lstrip()
    return Reply(
        text,
        message,
        parsed,
        sample.cut_off,
        prompt_tokens,
        len(sample.token_ids),
        content=content,
        reasoning=chat.readable(reasoning).strip() if reasoning else "",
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
        range(len(ids)), True, key=lambda count: CLOSE in chat.decode_reply(ids[:count])
    )


def _logprobs(chat: ChatFormat, sample: Generated) -> list[TokenLogprob]:
    tokenizer = chat.grammars.tokenizer

    def entry(token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> TokenLogprob:
        utf8 = tokenizer.decode_bytes([token]) if token < tokenizer.vocab_size else b""
        return TokenLogprob(utf8, logprob, [entry(*pair) for pair in top if pair[1] > IMPOSSIBLE])

    return list(map(entry, sample.token_ids, sample.logprobs, sample.top or repeat(())))

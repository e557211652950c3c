"""Makes a model answer once it has reasoned for `rollout.reasoning_length` tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from groupmesh.agents.record import Generated, Grammar, OutOfBudget, Thread, TokenRecord
from groupmesh.models.chat import ChatFormat, Context
from groupmesh.models.reasoning import CLOSE, Thinking, split_reasoning

# To look for the budget's end, tokens need not come one by one.
_COARSE_CHUNK = 32


@dataclass
class ReasoningBudget:
    """Samples one reply. The tokens that close its reasoning are context, and so have no loss."""

    record: TokenRecord
    chat: ChatFormat
    thread: Thread
    length: int
    thinking: Thinking
    stream: Callable[[int], bool] | None
    top_logprobs: int
    _seen: list[int] = field(default_factory=list)
    _is_spent: bool = False

    async def sample(
        self, context: Context, most: int | None, grammar: Grammar | None, after: Grammar | None
    ) -> Generated:
        """`after` is the grammar of what follows the reasoning."""
        sample, top, chunk = (
            self.record.sample,
            self.top_logprobs,
            1 if self.stream else _COARSE_CHUNK,
        )
        first = await sample(self.thread, context, most, self._ends_at, grammar, top, chunk)
        if not self._is_spent:
            return first
        closing = self.chat.encode_text(self.chat.end_of_reasoning)
        left = None if most is None else most - self.length - len(closing)
        if left is not None and left < 1:
            return replace(first, cut_off=True)
        if stream := self.stream:
            for token in closing:
                stream(token)
        self.thread.busy = True
        try:
            rest = await sample(self.thread, Context(closing), left, self.stream, after, top)
        except OutOfBudget:
            return replace(first, cut_off=True)
        except BaseException:
            self.thread.is_broken = True
            raise
        finally:
            self.thread.busy = False
        return replace(
            rest,
            token_ids=[*first.token_ids, *closing, *rest.token_ids],
            logprobs=[*first.logprobs, *[0.0] * len(closing), *rest.logprobs],
            top=[*first.top, *([] for _ in closing), *rest.top] if top else [],
        )

    def _ends_at(self, token: int) -> bool:
        self._seen.append(token)
        if self.stream and self.stream(token):
            return True
        if len(self._seen) == self.length and token not in self.chat.stop_ids:
            text = self.chat.decode_reply(self._seen)
            self._is_spent = (
                split_reasoning(text, self.thinking)[0] is not None and CLOSE not in text
            )
        return self._is_spent

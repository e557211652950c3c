"""Token masks from a grammar. Engine and trainer both compute them here, so that they agree."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from groupmesh.errors import UserError
from groupmesh.protocol.sampling import MAX_GRAMMAR_BYTES

_LIMITS = LLParserLimits(verbose_errors=False)
_PLACE = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?")


class GrammarError(UserError):
    """The grammar cannot be compiled, or is too costly to follow."""

    @classmethod
    def of(cls, message: str) -> "GrammarError":
        """Keeps what llguidance says is wrong, without its quotation of the grammar."""
        return cls(_PLACE.sub("", message.partition("\n")[0])[:300])


class Grammars:
    """Compiles grammars for one tokenizer. That releases the GIL, and any thread may ask."""

    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        self._load_tokenizer, self._lock = load_tokenizer, threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(256)(self._compile)

    @classmethod
    def of(cls, folder: Path) -> "Grammars":
        def load() -> Any:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(folder)

        return cls(load)

    @property
    def tokenizer(self) -> LLTokenizer:
        """This takes about a second to build, which a run without grammars never spends."""
        with self._lock:
            if self._tokenizer is None:
                from llguidance.hf import from_tokenizer

                try:
                    self._tokenizer = from_tokenizer(self._load_tokenizer())
                except ValueError as error:
                    raise GrammarError(f"the tokenizer takes no grammar: {error}") from None
            return self._tokenizer

    def matcher(self, grammar: str) -> LLMatcher:
        """Returns a new matcher, which is at the grammar's start."""
        return self._compiled(grammar).deep_copy()

    def allows(self, grammar: str, tokens: Sequence[int]) -> bool:
        return self.matcher(grammar).consume_tokens(list(tokens))

    def masks(self, grammar: str, tokens: Sequence[int]) -> Iterator[bytes]:
        """Yields the mask under which each token was sampled, with one bit for each id."""
        matcher = self.matcher(grammar)
        for token in tokens:
            mask = bytearray(matcher.compute_bitmask())
            if not matcher.consume_token(token):
                raise GrammarError(f"its grammar does not allow the sampled token {token}")
            # Where text is forced, the mask has only its usual split into tokens, on which
            # versions of llguidance may disagree.
            mask[token // 8] |= 1 << token % 8
            yield bytes(mask)

    def _compile(self, grammar: str) -> LLMatcher:
        if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"it has {size >> 10} KiB, above {MAX_GRAMMAR_BYTES >> 10}")
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # A schema that only refers to itself fails here.
        if matcher.is_error():
            raise GrammarError.of(matcher.get_error())
        return matcher

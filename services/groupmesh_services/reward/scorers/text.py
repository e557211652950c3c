"""The `exact_match`, `regex` and `format` scorers."""

import re
import unicodedata
from typing import Any

from groupmesh.config.rewards import ExactMatchOptions, FormatOptions, RegexOptions
from groupmesh_services.reward.scorers.scorer import Scorer, accepted_answers, after_thinking


def _equal(answer: str, truth: Any, ignore_case: bool) -> bool:
    def plain(text: str) -> str:
        return " ".join(
            unicodedata.normalize("NFC", text.casefold() if ignore_case else text).split()
        )

    return plain(answer) in map(plain, accepted_answers(truth))


def exact_match(options: ExactMatchOptions) -> Scorer:
    return Scorer.of(lambda text, truth: _equal(after_thinking(text), truth, options.ignore_case))


def regex(options: RegexOptions) -> Scorer:
    pattern = re.compile(options.pattern, re.IGNORECASE if options.ignore_case else 0)

    def score(response: str, truth: Any) -> bool:
        matches = list(pattern.finditer(after_thinking(response)))
        answer = matches[-1][min(pattern.groups, 1)] if matches else None
        return answer is not None and _equal(answer, truth, options.ignore_case)

    return Scorer.of(score)


def well_formed(options: FormatOptions) -> Scorer:
    pattern = re.compile(options.pattern, re.DOTALL)
    return Scorer.of(lambda response, _: pattern.fullmatch(response.strip()) is not None)

"""The `math` scorer. Plain numbers are compared exactly, and the rest by Math-Verify."""

import re
from fractions import Fraction
from typing import Any

from groupmesh_services.reward.scorers.final_answer import final_answer
from groupmesh_services.reward.scorers.numerals import NUMBER, as_fraction, tidy
from groupmesh_services.reward.scorers.scorer import accepted_answers

_SYMBOLIC_SECONDS = 5
_MAX_NESTING = 20
# Towers of powers, exponents of four digits and factorials of big numbers never finish.
_EXPLOSIVE = re.compile(
    r"\^[{(]?[^{}()^]*\^[{(]?[^{}()^]*\^|\^[{(]?\d{4}|\^[{(]?\d+\^[{(]?(?:\d\d|[6-9])|\d{5}\)?!|\^[^!]*[})]!"
)
_DECIMALS = re.compile(r"\.(\d{6,})")


def score_math(response: str, truth: Any) -> bool:
    golds = accepted_answers(truth)
    answer = final_answer(response)
    return bool(answer) and any(equivalent(answer or "", _gold(gold)) for gold in golds)


def _gold(truth: str) -> str:
    """A reference may be a worked solution."""
    marked = "\\boxed" in truth or "####" in truth
    return (marked and final_answer(truth)) or truth.strip().strip("$")


def equivalent(answer: str, gold: str) -> bool:
    if _plain(answer) == _plain(gold):
        return True
    ours, theirs = as_fraction(answer), as_fraction(gold)
    if ours is not None and theirs is not None:
        if ("%" in answer) != ("%" in gold):  # 35% may be written 35 or 0.35.
            return ours == theirs or (
                ours / 100 == theirs if "%" in answer else ours * 100 == theirs
            )
        return ours == theirs or _rounds_to(theirs, ours, answer) or _rounds_to(ours, theirs, gold)
    if theirs is not None and (not NUMBER.search(answer) or _is_list(answer)):
        return False
    if _EXPLOSIVE.search(answer.replace(" ", "")) or _nesting(answer) > _MAX_NESTING:
        return False
    return _symbolically_equal(answer, gold)


def _plain(text: str) -> str:
    text = " ".join(tidy(text).split()).rstrip(".")
    word = text.strip("()")
    return word.casefold() if word.replace(" ", "").isalpha() else text


def _is_list(answer: str) -> bool:
    return bool(re.search(r",(?!\d{3})|;|\bor\b|\band\b|\d +\d", tidy(answer)))


def _rounds_to(exact: Fraction, written: Fraction, text: str) -> bool:
    """A fraction with no finite decimal may be given to six places or more."""
    decimals = _DECIMALS.search(text)
    if not decimals or not written or 10**64 % exact.denominator == 0:
        return False
    return round(exact, len(decimals[1])) == written


def _nesting(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth += (character in "({[") - (character in ")}]")
        deepest = max(deepest, depth)
    return deepest


def _symbolically_equal(answer: str, gold: str) -> bool:
    """Math-Verify's timer is a signal, so this must run on a process's main thread."""
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    def read(text: str) -> list[Any]:
        parsed: list[Any] = parse(
            f"\\boxed{{{text}}}",
            [LatexExtractionConfig()],
            parsing_timeout=_SYMBOLIC_SECONDS,
            raise_on_error=True,
        )
        return parsed

    try:
        ours, theirs = read(answer), read(gold)
        if not verify(theirs, ours, timeout_seconds=_SYMBOLIC_SECONDS, raise_on_error=True):
            return False
    except TimeoutException:
        raise TimeoutError(f"no verdict on {answer!r:.80} in {_SYMBOLIC_SECONDS} s") from None
    # It rounds, and so takes any two tiny numbers for equal.
    exact = [p[0].doit() for p in (ours, theirs) if getattr(p[0], "is_number", False)]
    if len(exact) == 2 and all(value.is_Rational for value in exact):
        return bool(exact[0] == exact[1])
    return True

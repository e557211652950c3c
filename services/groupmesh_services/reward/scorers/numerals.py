"""Reads numbers as people and models write them, exactly."""

import re
from fractions import Fraction

_SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A minus that follows a number is a subtraction or a range.
_NUMBER = rf"(?<![\d.])(?:(?<![\w)])-)?[$€£¥₹]?-?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?"
NUMBER = re.compile(_NUMBER)
QUANTITY = re.compile(
    rf"(?P<number>{_NUMBER})(?:(?: (?P<part>\d+))?/(?P<denominator>\d+)(?![.,]?\d))?"
    rf"(?: ?(?P<percent>%)| (?P<scale>{'|'.join(_SCALES)})\b)?",
    re.IGNORECASE,
)
_UNITS = re.compile(r"(?: +[^\W\d_]{2,}| *(?:[cmk]m|kg|[€£°]))(?:[ /]?[^\W\d_]|\^\{?[23]\}?)*")
_NOT_UNITS = re.compile(r"\b(?:pi|or|sqrt|squared|cubed|factorial|not|dozen|halves|thirds)\b")
_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00f7": "/", "\u00a0": " "})
_TIDYING = [
    (re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox) ?\{([^{}]*)\}"), r" \1 "),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile(r"\^\{?\\circ\}?|\\!|\\left\b|\\right\b"), ""),
    (re.compile(r"\{,\}|(?<=\d)(?:\\,|\u202f|\u2009)(?=\d{3})"), ","),
    (re.compile(r"(?<!\\)\\[,; ]"), " "),
    (re.compile(r"\\[dt]frac"), r"\\frac"),
]
_LATEX_FRACTION = re.compile(r"(-?\d*) ?\\frac\{(\d+)\}\{(\d+)\}")


def tidy(text: str) -> str:
    """Removes typesetting that does not change a value."""
    text = text.translate(_SIGNS)
    if "\\" in text or "{" in text or not text.isascii():
        for pattern, replacement in _TIDYING:
            text = pattern.sub(replacement, text)
    return text


def as_fraction(text: str) -> Fraction | None:
    """The value of a text that is one number, with any currency, percent sign or unit words."""
    text = " ".join(tidy(text).split()).rstrip(".").replace("$ ", "$").replace(" ^", "^")
    text = _LATEX_FRACTION.sub(lambda m: f"{m[1]}{' ' * m[1][-1:].isdigit()}{m[2]}/{m[3]}", text)
    if len(text) > 1000 or not (match := QUANTITY.match(text)):
        return None
    rest = text[match.end() :].rstrip("$")
    if rest and (not _UNITS.fullmatch(rest) or _NOT_UNITS.search(rest)):
        return None
    try:
        value = Fraction(re.sub(r"[$€£¥₹,]", "", match["number"]))
        if match["part"]:
            part = Fraction(int(match["part"]), int(match["denominator"]))
            value += -part if value < 0 else part
        elif match["denominator"]:
            value /= int(match["denominator"])
    except (ValueError, ZeroDivisionError):
        return None
    return value * _SCALES.get((match["scale"] or "").lower(), 1)

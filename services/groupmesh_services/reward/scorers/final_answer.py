"""Finds the answer that a response finally commits to. It does not judge it."""

import re

from groupmesh_services.reward.scorers.numerals import NUMBER, QUANTITY, as_fraction, tidy
from groupmesh_services.reward.scorers.scorer import after_thinking

# No answer is this long, and the bound keeps every pattern here fast.
MAX_ANSWER_CHARACTERS = 1000
_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,4}\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<answer>([^<]{0,1000})</answer>")
_IS = r"[*_ ]{0,4}(?:(?:is|would be|will be|should be)\b[*_ ]{0,4}:?|[:=])"
# A heading such as "#### Step 1" is no answer.
_FINAL = re.compile(
    rf"####(?![ #]{{0,8}}(?:[a-z]{{2,}}(?:[ :]|\n+\S)|\d+[.)] +[a-z]))|final answer{_IS}", re.I
)
_STATED = re.compile(rf"\banswer{_IS}|^A:", re.IGNORECASE | re.MULTILINE)
_CORRECTION = re.compile(r"\b(?:correct\w*|actually|wait|instead|rather|mistake|final|no)\b", re.I)
_FILLER = r"(?:or|and|maybe|perhaps|possibly|alternatively|else|even|it|is|could|might|be)\b"
_JOINS = re.compile(rf"(?:[\s,;|$()]|\*\*|\\[()\[\],;]|\\q?quad|\\text|[{{}}]|{_FILLER})*", re.I)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b", re.IGNORECASE)
_MATH_SPAN = re.compile(r"\$\$?([^$]+)\$|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_NO_RESULT_BEFORE = re.compile(r"[\d)] *(?:[-+*/x^]|\\times|\\cdot|\\div) *\Z|\bnot +\Z")
_OPERATOR_AFTER = re.compile(r" *(?:[+*^=]|[-/x] *(?:[\d($]|\Z)|\\times|\\cdot|\\div)|[a-z\\({!]")
_WORDS = re.compile(r"(?<![\\\w])[^\W\d_]{2,} ")


def final_answer(response: str) -> str | None:
    """A marked answer, else a stated one, else the last number. Several come back as a list."""
    text = after_thinking(response).strip()
    marked = [found for found in (_boxed(text), _tagged(text), _after(_FINAL, text)) if found]
    if marked:
        answer = max(marked, key=lambda found: found[0])[1]
    elif (stated := _after(_STATED, text)) and stated[1]:
        answer = stated[1]
    else:
        answer = _last_number(text[-MAX_ANSWER_CHARACTERS:]) if _is_prose(text) else _in_line(text)
    return answer.strip() if answer and len(answer) <= MAX_ANSWER_CHARACTERS else None


def _is_prose(text: str) -> bool:
    """Or a bare sum, which may only repeat the question and must not be worked out for it."""
    if re.fullmatch(r"[-+*/\d\s.()?]+", tidy(text)):
        return True
    return "\n" in text or len(text) > 200 or bool(_WORDS.search(text))


def _boxed(text: str) -> tuple[int, str | None] | None:
    boxes: list[tuple[int, int, str]] = []
    position = 0
    while opening := _BOX.search(text, position):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                position = brace.end()
                boxes.append((opening.start(), position, text[opening.end() : brace.start()]))
                break
        else:
            return opening.start(), None  # It was cut off while writing its answer.
    if not boxes:
        return None
    start, end, answer = boxes.pop()
    last_start, answers = start, [answer]
    while boxes and _offers_choice(text[boxes[-1][1] : start]):
        start, _, other = boxes.pop()
        answers.append(other)
    return last_start, _with_alternatives(answers[::-1], tidy(text[end : end + 60]))


def _offers_choice(gap: str) -> bool:
    if len(gap) > 60 or _CORRECTION.search(gap):
        return False
    return bool(_JOINS.fullmatch(gap) or _OR.search(gap))


def _lists(gap: str) -> bool:
    """Whether two numbers with this between them are items of a list. "7 is 50" is none."""
    return bool(_JOINS.fullmatch(gap) and (_OR.search(gap) or not re.search(r"\b(is|be)\b", gap)))


def _with_alternatives(answers: list[str], rest: str) -> str:
    """Adds a number that follows as "or 12". Repeats of one value count once."""
    if (other := NUMBER.search(rest)) and _OR.search(gap := rest[: other.start()]):
        without_unit = re.sub(r"\A \w+ (?=or\b)", " ", gap)
        answers = [*answers, other[0]] if _lists(without_unit) else answers
    distinct = {as_fraction(answer) or answer.strip(): answer for answer in answers}
    return ", ".join(distinct.values())


def _tagged(text: str) -> tuple[int, str | None] | None:
    matches = list(_TAG.finditer(text))
    return (matches[-1].start(), _in_line(matches[-1][1])) if matches else None


def _after(marker: re.Pattern[str], text: str) -> tuple[int, str | None] | None:
    if not (matches := list(marker.finditer(text))):
        return None
    rest = text[matches[-1].end() :].lstrip(" *_:#\t\r\n")
    rest = re.sub(r"\A(\\\[|\$\$)\s*(.{1,1000}?)\s*(\\\]|\$\$)", r"$\2$", rest, flags=re.DOTALL)
    line = rest.partition("\n")[0]
    # With nothing after it ("the final answer is above"), an earlier box still stands.
    if matches[-1][0] != "####" and _BOX.search(text) and not NUMBER.search(tidy(line[:200])):
        return None
    return matches[-1].start(), _in_line(line)


def _in_line(line: str) -> str | None:
    """The answer in a short text that should hold little else."""
    if len(line) > MAX_ANSWER_CHARACTERS:
        return None
    line = tidy(line).replace("**", "").strip(" *_`\t\r\n")
    span = _MATH_SPAN.match(line)
    if span and not _WORDS.search(inner := span[1] or span[2]):
        return _with_alternatives([inner], line[span.end() :])
    if first := QUANTITY.match(line):
        rest = line[first.end() :]
        following = NUMBER.search(rest)
        if following and _lists(rest[: following.start()]) and "(" not in rest:
            return ", ".join(NUMBER.findall(line))
        if not _OPERATOR_AFTER.match(rest) and not re.match(r":\d", rest):
            return _with_alternatives([first[0]], rest)
    if "=" in line and QUANTITY.match(result := line.rpartition("=")[2].strip()):
        return line if _OR.search(line) else _in_line(result)
    if _WORDS.search(line) and NUMBER.search(line):
        return _last_number(line)
    return line.rstrip(".")


def _last_number(text: str) -> str | None:
    """Not one that ends a list, and not an operand of a sum that was never worked out."""
    text = tidy(text).replace("**", "")
    if not (numbers := list(QUANTITY.finditer(text))):
        return None
    last = numbers[-1]
    spans = [s for s in _MATH_SPAN.finditer(text) if s.start() < last.end() <= s.end()]
    if spans and not _WORDS.search(inner := spans[0][1] or spans[0][2]):
        return _in_line(inner.rpartition("=")[2])
    before, after = text[: last.start()], text[last.end() :]
    if _NO_RESULT_BEFORE.search(before[-20:]) or re.match(r" *[-+*/^=](?: |\Z)", after):
        return None
    if len(numbers) > 1 and as_fraction(numbers[-2][0]) != as_fraction(last[0]):
        gap = text[numbers[-2].end() : last.start()]
        if _lists(gap.strip(".?-")):
            return None
    return last[0]

"""What kind an error is, whether it may pass, and whether two are the same."""

import re

from groupmesh.v1 import events_pb2 as events
from groupmesh.v1 import plans_pb2 as pb

_BY_OUTCOME = {
    events.TOOL_OUTCOME_OK: pb.ERROR_KIND_UNSPECIFIED,
    events.TOOL_OUTCOME_BAD_ARGUMENTS: pb.ERROR_KIND_PARAMETERS,
    events.TOOL_OUTCOME_UNKNOWN_TOOL: pb.ERROR_KIND_UNKNOWN_TOOL,
    events.TOOL_OUTCOME_TIMEOUT: pb.ERROR_KIND_TIMEOUT,
}
_TIMEOUT = re.compile(r"timed? ?out|deadline|\b(408|504)\b|超时", re.IGNORECASE)
_PASSING = re.compile(
    r"\b(429|502|503)\b|temporar|unavailable|try again|rate.?limit|connection|overloaded|稍后|繁忙",
    re.IGNORECASE,
)
_PARAMETERS = re.compile(
    r"(Value|Type|Key|Validation)Error|\b(400|422)\b|invalid|argument"
    r"|parameter|not arithmetic|by zero|参数",
    re.IGNORECASE,
)
# Dates, times, durations, hexadecimal ids, long numbers, and whatever is called an id.
_INCIDENTAL = re.compile(
    r"\d{4}-\d\d-\d\dT?|\d\d?:\d\d(:\d\d)?([.,]\d+)?(Z|[+-]\d\d:?\d\d)?"
    r"|\b\d{1,9}(\.\d{1,9})? ?m?s\b"
    r"|\b(0x)?(?=[a-f-]{0,40}\d)[0-9a-f-]{8,}\b"
    r"|(?<![a-z])(id|request|req|trace)[ =:#_-]{1,3}[\w-]{0,40}\d[\w-]*",
    re.IGNORECASE,
)


def kind_of(use: events.ToolUse) -> pb.ErrorKind.ValueType:
    if use.outcome in _BY_OUTCOME:
        return _BY_OUTCOME[use.outcome]
    if _TIMEOUT.search(use.output):
        return pb.ERROR_KIND_TIMEOUT
    is_ours = _PARAMETERS.search(use.output) and not _PASSING.search(use.output)
    return pb.ERROR_KIND_PARAMETERS if is_ours else pb.ERROR_KIND_SERVER


def is_transient(attempt: pb.StepAttempted) -> bool:
    is_busy = attempt.error_kind == pb.ERROR_KIND_SERVER and _PASSING.search(attempt.output)
    return attempt.error_kind == pb.ERROR_KIND_TIMEOUT or bool(is_busy)


def are_alike(one: pb.StepAttempted, other: pb.StepAttempted) -> bool:
    return one.error_kind == other.error_kind and _gist(one.output) == _gist(other.output)


def _gist(error: str) -> list[str]:
    return _INCIDENTAL.sub("#", error).casefold().split()

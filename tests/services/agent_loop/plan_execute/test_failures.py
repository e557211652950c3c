import pytest

from groupmesh.v1 import events_pb2, plans_pb2
from groupmesh_services.agent_loop.plan_execute.failures import are_alike, is_transient, kind_of


def failure(text):
    use = events_pb2.ToolUse(outcome=events_pb2.TOOL_OUTCOME_FAILED, output=text)
    return plans_pb2.StepAttempted(output=text, error_kind=kind_of(use))


@pytest.mark.parametrize(
    ("text", "kind", "transient"),
    [
        ("ValueError: bad port", "PARAMETERS", False),
        ("HTTP 500", "SERVER", False),
        ("ConnectionError: invalid handshake", "SERVER", True),
        ("read timed out", "TIMEOUT", True),
        ("参数错误", "PARAMETERS", False),
    ],
)
def test_kinds(text, kind, transient):
    attempt = failure(text)
    assert (attempt.error_kind, is_transient(attempt)) == (
        plans_pb2.ErrorKind.Value(f"ERROR_KIND_{kind}"),
        transient,
    )


def test_ids_and_times_make_no_difference_and_codes_do():
    text = "HTTP {} at {} after {} (request_id={}, job {})"
    first = failure(text.format(500, "2026-01-02T03:04:05Z", "1.5s", "ab12", "0f8fad5b-d9cb-469f"))
    rest = "2026-03-04T11:22:33.5+01:00", "210 ms", "zz9", "7c9e6679-7425-40de"
    assert are_alike(first, failure(text.format(500, *rest)))
    assert not are_alike(first, failure(text.format(501, *rest)))

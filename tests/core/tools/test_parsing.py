import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupmesh.tools import ToolCall, parse_tool_calls
from groupmesh.tools.parsing import FORMATS, write_tool_call
from tests.support.builders import shared_rows
from tests.support.fuzz import PIECES

ADD = ToolCall("add", {"a": "1"})
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def test_the_reference_cases():
    for case in shared_rows("tool_calls.jsonl"):
        parsed = parse_tool_calls(case["text"], format="hermes")
        calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
        assert (calls, parsed.malformed) == (case["calls"], case["malformed"]), case["kind"]


@pytest.mark.parametrize("format", ["hermes", "llama_json"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(TEXT, JSON, max_size=3), max_size=3))
def test_whatever_the_arguments_hold_they_come_back(format, arguments):
    calls = [ToolCall("tool", given) for given in arguments]
    text = 'Well, {so} " then.\n'.join(["", *(write_tool_call(c, format) for c in calls)])
    assert parse_tool_calls(text, format).attempts == calls


@pytest.mark.parametrize("format", FORMATS)
def test_calls_in_reasoning_are_ignored_even_if_it_opened_in_the_prompt(format):
    call = write_tool_call(ADD, format)
    for opening in ("<think>", ""):
        parsed = parse_tool_calls(
            f"{opening}Perhaps {call}, or {call[:-15]}\n</think>{call}", format
        )
        assert parsed.attempts == [ADD]


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_that_is_cut_short_never_runs_with_other_arguments(format):
    text = write_tool_call(ADD, format)
    for end in range(len(text)):
        assert parse_tool_calls(text[:end], format).calls in ([], [ADD])
    assert parse_tool_calls(text[: text.index("1") + 1], format).malformed == 1


def test_llama_lists_and_answers_that_only_look_like_calls():
    call = write_tool_call(ADD, "llama_json")
    for text in (f"<|python_tag|>{call}; {call}", f"[{call}, {call}]"):
        assert parse_tool_calls(text, "llama_json").attempts == [ADD, ADD]
    assert not parse_tool_calls('{"name": "Ada", "born": 1815}', "llama_json").attempts


def test_qwen_values_keep_their_inner_white_space():
    call = ToolCall("run", {"code": "  if a < b:\n    print('</tool_call>')\n", "n": "007"})
    assert parse_tool_calls(write_tool_call(call, "qwen_xml"), "qwen_xml").attempts == [call]


@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud83c"', "[" * 5000, "9" * 5000, '"open'])
def test_a_bad_value_costs_only_its_own_call(value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>'
    parsed = parse_tool_calls(text + write_tool_call(ADD, "hermes"))
    assert (parsed.calls, parsed.malformed) == ([ADD], 1)


@pytest.mark.parametrize("format", FORMATS)
def test_fuzzing_finds_no_crash(format):
    chance = random.Random(format)
    for _ in range(4000):
        for call in parse_tool_calls("".join(chance.choices(PIECES, k=14)), format).calls:
            assert call.name and json.dumps(call.arguments, allow_nan=False)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match="hermes, llama_json, qwen_xml"):
        parse_tool_calls("", "xml")

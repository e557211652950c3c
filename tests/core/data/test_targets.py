import json

import pytest

from groupmesh.config.data import Columns
from groupmesh.data.rows import read_rows
from groupmesh.data.targets import is_trained, tools_of
from groupmesh.errors import UserError
from tests.support.builders import write_lines

ASK, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM, MORE = {"role": "system", "content": "S"}, {"role": "user", "content": "Q2"}
LAST = {"role": "assistant", "content": "A2"}
OPEN = {"role": "assistant", "content": "<think>"}
FUNCTION = {"name": "add", "arguments": {"a": 1}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "2"}


def read(folder, record, purpose="targets", **columns):
    path = write_lines(folder / "a.jsonl", [record])
    ((_, row),) = read_rows([str(path)], Columns(**columns), purpose=purpose)
    return row


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


@pytest.mark.parametrize(
    ("record", "prompt", "target"),
    [
        ({"messages": [SYSTEM, ASK, REPLY, MORE, LAST]}, [SYSTEM, ASK], [REPLY, MORE, LAST]),
        ({"messages": [ASK, REPLY, MORE]}, [ASK], [REPLY]),
        ({"messages": [LAST, ASK, REPLY]}, [LAST, ASK], [REPLY]),
        ({"messages": json.dumps([ASK, REPLY])}, [ASK], [REPLY]),
        ({"messages": [ASK, REPLY], "answer": "7", "solution": "x"}, [ASK], [REPLY]),
        ({"prompt": [ASK, OPEN], "answer": "A"}, [ASK, OPEN | {"prefix": True}], [REPLY]),
        ({"prompt": "Q", "completion": "A", "answer": "7"}, [ASK], [REPLY]),
        ({"prompt": [ASK, REPLY, MORE], "completion": [LAST]}, [ASK, REPLY, MORE], [LAST]),
        ({"prompt": [ASK, REPLY, MORE], "answer": "A2"}, [ASK, REPLY, MORE], [LAST]),
        ({"problem": "Q", "solution": "A", "answer": "7"}, [ASK], [REPLY]),
        ({"prompt": "Q", "reward_model": {"ground_truth": "A"}}, [ASK], [REPLY]),
        ({"question": "Q", "answer": "So.\n#### 7"}, [ASK], [REPLY | {"content": "So.\n#### 7"}]),
        ({"question": "Q", "answer": 0}, [ASK], [REPLY | {"content": "0"}]),
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
            [SYSTEM, ASK | {"content": "Q\n\nI"}],
            [REPLY],
        ),
        (
            {"question": "Q", "choices": ["x", "y"], "answer": "y"},
            [ASK | {"content": "Q\n\nA. x\nB. y"}],
            [REPLY | {"content": "B"}],
        ),
        (sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")), [SYSTEM, ASK], [REPLY]),
        (
            sharegpt(
                ("human", "Q"),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", "2"),
                ("gpt", "A"),
            ),
            [ASK],
            [CALL, RESULT, REPLY],
        ),
        (
            {
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": FUNCTION | {"arguments": '{"a": 1}'}}],
                    },
                ]
            },
            [ASK],
            [CALL],
        ),
    ],
)
def test_each_layout_gives_its_prompt_and_its_target(tmp_path, record, prompt, target):
    row = read(tmp_path, record)
    assert (row["messages"], row["target"]) == (prompt, target)


def test_the_answer_key_chooses_among_the_columns(tmp_path):
    record = {"problem": "Q", "solution": "worked", "answer": "A"}
    assert read(tmp_path, record, answer_key="answer")["target"] == [REPLY]


def test_a_held_out_row_may_answer_in_its_completion(tmp_path):
    for completion in ("A", [REPLY]):
        row = read(tmp_path, {"prompt": "Q", "completion": completion}, "completions")
        assert (row["messages"], row["ground_truth"], row.get("target")) == ([ASK], "A", None)


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"prompt": "Q"}, "nothing to train on"),
        ({"messages": [ASK, OPEN | {"prefix": True}]}, "nothing to train on"),
        ({"messages": [ASK, REPLY | {"weight": 0}]}, "nothing to train on"),
        ({"messages": [ASK, REPLY | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [ASK, REPLY | {"content": " "}, MORE, LAST]}, "turn is empty"),
        ({"messages": [ASK, REPLY], "tools": "add"}, "list of schemas"),
        (sharegpt(("human", "Q"), ("function_call", "add(1)")), "needs a `name`"),
        ({"text": "Q", "test_list": ["assert f()"]}, "holds tests"),
        ({"prompt": "Q", "answer": ["a", "b"]}, "a message needs"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused_by_line(tmp_path, record, problem):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{problem}"):
        read(tmp_path, record)


@pytest.mark.parametrize("who", ["gpt", "GPT", " bot ", "model", "assistant", "function_call"])
def test_a_weight_of_0_leaves_a_turn_out_however_its_speaker_is_spelled(tmp_path, who):
    record = sharegpt(("human", "Q"), (who, json.dumps(FUNCTION)), ("human", "Q2"), ("gpt", "A2"))
    record["conversations"][1]["weight"] = 0
    assert list(map(is_trained, read(tmp_path, record)["target"])) == [False, False, True]


@pytest.mark.parametrize("column", ["tools", "Tools", " TOOLS "])
def test_a_rows_tools_are_found_however_their_column_is_spelled(tmp_path, column):
    row = read(tmp_path, {"messages": [ASK, REPLY], column: [{"name": "add"}]})
    assert tools_of(row["columns"]) == [{"type": "function", "function": {"name": "add"}}]

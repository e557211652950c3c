import random

import pytest

from groupmesh.agents.reading import read_reply
from groupmesh.agents.record import Generated
from groupmesh.agents.replies import Question
from groupmesh.agents.streaming import ReplyStream
from groupmesh.models.chat import ChatFormat
from groupmesh.tools.parsing import CALL_OPENINGS, ToolCall, write_tool_call
from tests.support.models import TURN_END, make_tokenizer

PIECES = ["a", "ab", " ", "\n", "é", "好", "<", "<to", "{", "</th", "</think>", "ST", "STOP", "<s>"]


@pytest.fixture(scope="module", params=[False, True], ids=["tags as text", "special tags"])
def chat(request, tmp_path_factory):
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    if request.param:
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return ChatFormat(folder)


def follow(chat, text, thinking="none", form="hermes"):
    deltas, ids = [], []
    stream = ReplyStream(chat, thinking, ["STOP"], CALL_OPENINGS[form], deltas.append)
    for token in [*chat.encode_text(text), TURN_END]:
        ids.append(token)
        if stream.add(token):
            break
    question = Question([], [{"name": "f"}], stop=["STOP"])
    return deltas, read_reply(chat, form, question, thinking, Generated(ids, [], False), 0)


@pytest.mark.parametrize("form", ["hermes", "llama_json"])
def test_nothing_is_sent_that_the_whole_reply_does_not_start_with(chat, form):
    chance, call = random.Random(0), write_tool_call(ToolCall("f", {}), form)
    for _ in range(400):
        text = "".join(chance.choices(PIECES, k=chance.randrange(8)))
        text = chance.choice(["", "<think>", " <think>\n"]) + text + chance.choice(["", call])
        deltas, reply = follow(chat, text, chance.choice(["none", "opened"]), form)
        reasoning, content = (
            "".join(getattr(d, k) for d in deltas) for k in ("reasoning", "content")
        )
        assert reply.reasoning.startswith(reasoning), text
        assert reply.content.startswith(content.lstrip() if reply.calls else content), text
        assert "STOP" not in reply.text and reply.stopped_by == ("STOP" if "STOP" in text else None)


def test_text_is_sent_with_the_token_that_settles_it(chat):
    deltas, reply = follow(chat, "<think>x</think>\né<ySTOP and on")
    assert [d.reasoning or d.content for d in deltas if d.reasoning or d.content] == [
        "x",
        "é",
        "<y",
    ]
    assert (reply.reasoning, reply.content) == ("x", "é<y")
    assert reply.reasoning_tokens == len(chat.encode_text("<think>x</think>"))

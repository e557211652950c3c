"""Whatever a grammar lets a model write, the parser reads and the schema accepts."""

import json
import random

import jsonschema
import numpy as np
import pytest

from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.tools.arguments import typed
from groupmesh.tools.constraints import ToolChoice, reply_grammar
from groupmesh.tools.parsing import FORMATS, ToolCall, parse_tool_calls, write_tool_call
from tests.support.models import TURN_END, make_tokenizer

PARAMETERS = {
    "type": "object",
    "$defs": {"Unit": {"enum": ["C", "F"]}},
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "all": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "now"}},
]
CALL = ToolCall("look", {"city": "Köln", "days": 2, "unit": None})
ANSWER = {"type": "object", "properties": {"n": {"type": "boolean"}}, "additionalProperties": False}
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@pytest.fixture(scope="module", params=[[], TAGS], ids=["tags as text", "tags as tokens"])
def chat(request, tmp_path_factory):
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_tokens(request.param)
    tokenizer.save_pretrained(folder)
    return ChatFormat(folder)


def allows(chat, grammar, text):
    return chat.grammars.allows(grammar, [*chat.encode_text(text), TURN_END])


def walk(chat, grammar, seed):
    """Writes random text under the grammar. It likes whatever would end a value."""
    chance, matcher, ids = random.Random(seed), chat.grammars.matcher(grammar), []
    endings = [chat.encode_text(text) for text in ['"', "\n</parameter>", "<tool_call>", '{"name"']]
    while ids[-1:] != [TURN_END]:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        more = chance.choice([*endings, [TURN_END]])
        if bits.sum() < 50 or chance.random() < 0.5 or matcher.validate_tokens(more) < len(more):
            more = [chance.choice(bits.nonzero()[0].tolist())]
        assert matcher.consume_tokens(more), matcher.get_error()
        ids += more
    return chat.decode(ids)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("choice", "fewest", "most"),
    [
        (ToolChoice(), 0, 99),
        (ToolChoice(parallel=False), 0, 1),
        (ToolChoice(required=True), 1, 99),
        (ToolChoice(True, ("look",), False), 1, 1),
    ],
)
def test_every_call_that_can_be_written_fits_its_tool(chat, form, choice, fewest, most):
    grammar, counts = reply_grammar(chat, form, None, TOOLS, choice, "none"), []
    for seed in range(15):
        parsed = parse_tool_calls(text := walk(chat, grammar, seed), form)
        assert not parsed.malformed, text
        counts.append(len(parsed.calls))
        for call in parsed.calls:
            assert call.name in (choice.names or ("look", "now"))
            arguments = (typed(call, TOOLS) if form == "qwen_xml" else call).arguments
            jsonschema.validate(arguments, PARAMETERS if call.name == "look" else {"const": {}})
    assert fewest <= min(counts) and 1 <= max(counts) <= most


@pytest.mark.parametrize("form", FORMATS)
def test_a_reply_is_calls_or_else_an_answer_that_fits_the_schema(chat, form):
    call = write_tool_call(CALL, form)
    free, bound = (
        reply_grammar(chat, form, s, TOOLS, ToolChoice(), "none") for s in (None, ANSWER)
    )
    for text in ["", "1 < 2 {so}", call, f"Well.\n{call}\n{call}"]:
        assert allows(chat, free, text), text
    assert not allows(chat, free, call.replace("2", "0"))
    assert allows(chat, bound, call) and allows(chat, bound, '{"n": true}')
    assert not allows(chat, bound, "Well.") and not allows(chat, bound, '{"n": 1}')


@pytest.mark.parametrize(
    ("thinking", "text", "fits"),
    [
        ("opened", "Hm {\n</think>\n\n{}", True),
        ("opened", "{}", False),
        ("possible", "<think>Hm</think>{}", True),
        ("possible", "{}", True),
        ("possible", "<think>Hm</think>So", False),
        ("none", "<think>Hm</think>{}", False),
    ],
)
def test_reasoning_is_free_and_the_answer_after_it_is_not(chat, thinking, text, fits):
    grammar = reply_grammar(chat, "hermes", ANSWER, [], ToolChoice(), thinking)
    assert allows(chat, grammar, text) == fits


@pytest.mark.parametrize("thinking", ["opened", "possible"])
def test_reasoning_may_come_before_text_and_before_calls(chat, thinking):
    grammar = reply_grammar(chat, "hermes", None, TOOLS, ToolChoice(), thinking)
    start = "<think>\n" * (thinking == "possible")
    for text in ("Sunny.", write_tool_call(CALL, "hermes")):
        assert allows(chat, grammar, f"{start}Hm\n</think>\n\n{text}")


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"type": "array", "uniqueItems": True}, "Unimplemented keys.*uniqueItems"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, ""),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        ({"properties": dict.fromkeys(map(str, range(2001)), True)}, "2001 properties"),
        ({"const": "x" * 2**18}, "above 256"),
        ({"minimum": float("nan")}, "JSON"),
        (json.loads('{"items": ' * 300 + "{}" + "}" * 300), "recursion"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(chat, schema, problem):
    with pytest.raises(UserError, match=f"^schema: .*{problem}"):
        reply_grammar(chat, "hermes", schema, [], ToolChoice(), "none")


@pytest.mark.parametrize("form", FORMATS)
def test_only_a_strict_function_insists_on_its_schema_and_a_name_stays_text(chat, form):
    name, required = 'a "b" \\ | /c/', ToolChoice(required=True)
    function = {"name": name, "parameters": {"properties": {"x": {"uniqueItems": True}}}}
    grammar = reply_grammar(chat, form, None, [function], required, "none")
    assert allows(chat, grammar, write_tool_call(ToolCall(name, {"x": [1, 1]}), form))
    with pytest.raises(UserError, match=r"^tools: a .*uniqueItems"):
        reply_grammar(chat, form, None, [function | {"strict": True}], required, "none")

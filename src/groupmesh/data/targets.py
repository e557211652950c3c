"""Finds what a row teaches in supervised training: the messages that follow its prompt."""

import json
from typing import Any

from groupmesh.data import answers, conversations
from groupmesh.data.cells import column_name, text_of, unpacked
from groupmesh.protocol.messages import Messages

#: A worked solution comes before the bare answer, which is the last resort.
COMPLETION_KEYS = ("completion", "output", "response", "solution")


def find_completion(named: dict[str, Any], answer_key: str | None) -> tuple[str, Any]:
    """Returns the completion's column and its value. The config's `answer_key` decides."""
    return answers.find_answer(named, (answer_key,) if answer_key else COMPLETION_KEYS)


def as_messages(completion: Any) -> Messages:
    """Reads a completion that is text, a number, or a list of messages."""
    completion = conversations.unpack_prompt(completion)
    if isinstance(completion, list):
        return conversations.read_messages(with_calls(completion))
    return [{"role": "assistant", "content": text_of(completion, "the target")}]


def with_calls(messages: Any) -> Any:
    """Gives tool calls the form that templates take, whether OpenAI or ShareGPT wrote them."""
    return list(map(_with_calls, messages)) if isinstance(messages, list) else messages


def split_at_first_reply(messages: Messages) -> tuple[Messages, Messages]:
    """Splits a conversation into its prompt and its target. An opening greeting is prompt."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else 0
    first = roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)
    return messages[:first], messages[first:]


def is_trained(message: dict[str, Any]) -> bool:
    """Tells if a target's message has a loss. OpenAI's files leave one out by `weight: 0`."""
    is_reply = message["role"] == "assistant" and not message.get("prefix")
    return is_reply and message.get("weight", 1) not in (0, "0")


def checked(target: Messages) -> Messages:
    """Drops what follows the last trained turn, and refuses a target that would teach silence."""
    trained = [index for index, message in enumerate(target) if is_trained(message)]
    if not trained:
        raise ValueError(
            "nothing to train on: no assistant turn, no answer, and none of the columns "
            f"{', '.join(COMPLETION_KEYS)}. data.answer_key names another"
        )
    for message in (target[index] for index in trained):
        if not message["content"].strip() and not message.get("tool_calls"):
            raise ValueError(
                "an assistant turn is empty, which would teach the model to say nothing"
            )
        if message.get("weight", 1) not in (1, "1"):
            raise ValueError(f"a message's weight must be 0 or 1, not {message['weight']!r:.40}")
    return target[: trained[-1] + 1]


def tools_of(columns: dict[str, Any]) -> list[Any]:
    """Returns the schemas in a row's `tools` column, in OpenAI's form."""
    found = (value for key, value in columns.items() if column_name(key) == "tools")
    tools = unpacked(next(found, None)) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"`tools` should be a list of schemas, not {tools!r:.60}")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def _with_calls(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    calls = unpacked(message.get("tool_calls"))
    weight = {} if message.get("weight") is None else {"weight": message["weight"]}
    if str(message.get("from")).strip().lower() == "function_call":
        calls = unpacked(message.get("value"))
        message = {"role": "assistant", "content": ""} | weight
    elif weight:  # Reading a ShareGPT message drops its other keys.
        message = conversations.read_messages([message])[0] | weight
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    listed = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [_call(call, n) for n, call in enumerate(listed)]}


def _call(call: Any, position: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a `name`, not {call!r:.80}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise ValueError(f"a tool call's arguments are not JSON: {arguments!r:.80}") from None
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or f"call{position:05}", "type": "function", "function": function}

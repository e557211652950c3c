"""An agent that knows nothing of groupmesh. It reads a task, and prints its answer."""

from openai import OpenAI

TOOL = {
    "name": "multiply",
    "description": "Multiplies two numbers.",
    "parameters": {"a": {"type": "integer"}, "b": {"type": "integer"}},
}
EXAMPLE = [
    {"role": "user", "content": "What is 613 times 48?"},
    {"role": "assistant", "content": '{"name": "multiply", "parameters": {"a": 613, "b": 48}}'},
    {"role": "tool", "content": "29424", "tool_call_id": "example"},
    {"role": "assistant", "content": "29424"},
]


def multiply(arguments):
    a, b = ("".join(filter(str.isdecimal, part)) for part in (arguments + ",").split(",")[:2])
    return str(int(a) * int(b)) if a and b else "Error: give a and b"


client = OpenAI()
messages = [*EXAMPLE, {"role": "user", "content": input()}]
for _ in range(2):
    tools = [{"type": "function", "function": TOOL}]
    reply = (
        client.chat.completions.create(model="any", messages=messages, tools=tools)
        .choices[0]
        .message
    )
    messages.append(reply)
    for call in reply.tool_calls or ():
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "content": multiply(call.function.arguments)}
        )
    if not reply.tool_calls:
        break
print(reply.content or "")

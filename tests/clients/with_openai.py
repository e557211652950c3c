import json
import sys

from openai import OpenAI

completions, messages = OpenAI().chat.completions, [{"role": "user", "content": "Add them"}]
request = {
    "model": "m",
    "messages": messages,
    "tools": [{"type": "function", "function": {"name": "add"}}],
}
while True:
    if sys.argv[1] == "stream":
        with completions.stream(**request) as stream:
            reply = stream.get_final_completion().choices[0].message
    else:
        reply = completions.create(**request).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        total = sum(json.loads(call.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
print(reply.content)

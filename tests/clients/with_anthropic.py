import sys

from anthropic import Anthropic, beta_tool
from pydantic import BaseModel


class Sums(BaseModel):
    sums: list[int]


@beta_tool
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


runner = Anthropic().beta.messages.tool_runner(
    model="claude-sonnet-4-5",
    max_tokens=1024,
    tools=[add],
    messages=[{"role": "user", "content": "Add them"}],
    output_format=Sums,
    stream=sys.argv[1] == "stream",
)
print(*runner.until_done().parsed_output.sums, sep=" and ")

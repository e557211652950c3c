import asyncio
import sys

from pydantic import BaseModel
from pydantic_ai import Agent


class Sums(BaseModel):
    sums: list[int]


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def main(mode, api):
    model = "claude-sonnet-4-5" if api == "anthropic" else "gpt-5"
    agent = Agent(f"{api}:{model}", tools=[add], output_type=Sums)
    if mode == "stream":
        async with agent.run_stream("Add them") as result:
            output = await result.get_output()
    else:
        output = (await agent.run("Add them")).output
    print(*output.sums, sep=" and ")


asyncio.run(main(*sys.argv[1:]))

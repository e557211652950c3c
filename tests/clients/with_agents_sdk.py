import asyncio
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api
from pydantic import BaseModel


class Sums(BaseModel):
    sums: list[int]


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def main(mode, api):
    if api != "responses":
        set_default_openai_api(api)
    adder = Agent(name="adder", instructions="Add.", tools=[add], output_type=Sums)
    desk = Agent(name="desk", instructions="Pass it on.", handoffs=[adder])
    if mode == "stream":
        result = Runner.run_streamed(desk, "Add them")
        kinds = {
            getattr(getattr(e, "data", None), "type", "") async for e in result.stream_events()
        }
        assert "response.output_text.delta" in kinds
    else:
        result = await Runner.run(desk, "Add them")
    print(*result.final_output.sums, sep=" and ")


asyncio.run(main(*sys.argv[1:]))

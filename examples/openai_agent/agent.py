"""An agent that knows nothing of groupmesh. It reads a task, and prints its answer."""

from agents import Agent, ModelSettings, Runner, function_tool
from pydantic import BaseModel


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


class Answer(BaseModel):
    product: int


agent = Agent(
    name="Calculator",
    instructions="Answer with the tool's result.",
    tools=[multiply],
    model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
    output_type=Answer,
)
print(Runner.run_sync(agent, input()).final_output.product)

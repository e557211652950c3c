"""An agent that knows nothing of groupmesh. It reads a task, and prints its answer."""

from agents import Agent, ModelSettings, Runner, function_tool


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


agent = Agent(
    name="Calculator",
    instructions="Copy the numbers of the question into a call. Then say its result.",
    tools=[multiply],
    model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
)
print(Runner.run_sync(agent, input()).final_output)

import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


model = ChatOpenAI(model="m", streaming=sys.argv[1] == "stream")
print(create_agent(model, [add]).invoke({"messages": "Add them"})["messages"][-1].content)

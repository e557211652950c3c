import sys

from langchain.chat_models import init_chat_model
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


mode, api = sys.argv[1:]
options = {"use_responses_api": True} if api == "responses" else {}
name = "anthropic:claude-sonnet-4-5" if api == "anthropic" else "openai:gpt-5"
model = init_chat_model(name, streaming=mode == "stream", **options).bind_tools([add])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([add]))
graph.add_edge(START, "model").add_edge("tools", "model")
graph.add_conditional_edges("model", tools_condition)
print(graph.compile().invoke({"messages": "Add them"})["messages"][-1].text)

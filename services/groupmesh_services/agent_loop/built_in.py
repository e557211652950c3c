"""The `single_turn` and `tool` agents."""

from groupmesh.agents import AgentLoop, Episode


class SingleTurn(AgentLoop):
    async def run(self, episode: Episode) -> None:
        await episode.chat()


class ToolAgent(AgentLoop):
    """Runs the model's calls and shows it the results, until it replies without any."""

    async def run(self, episode: Episode) -> None:
        examples = [m.model_dump() for m in episode._kit.config.tool_calls.examples]
        start = int(episode.messages[0]["role"] == "system")
        episode.messages[start:start] = examples
        episode._examples = len(examples)
        async with episode.tools() as tools:
            while True:
                reply = await episode.chat(tools=tools.schemas)
                if not reply.wants_tools:
                    return
                episode.messages += [reply.message, *await tools.answer(reply)]

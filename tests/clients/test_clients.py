"""Other people's clients, against the endpoint. `make check-clients` installs and runs them."""

import asyncio
import os
import shutil
import sys

import pytest

from tests.support.agents import ScriptedModel
from tests.support.builders import ROOT
from tests.support.endpoints import endpoint
from tests.support.models import TEMPLATE

HERE, INSTALLED = ROOT / "tests/clients", ROOT / ".venv-clients"
CALL = '<tool_call>{{"name": "{}", "arguments": {}}}</tool_call>'
ADDING = "".join(CALL.format("add", f'{{"a": 19, "b": {b}}}') for b in (23, 1))
SUMS = '{"sums": [42, 20]}'
# For each client: its program, the model's replies, and the segments of each sequence.
CLIENTS = {
    "openai": ("with_openai.py", [ADDING, "42 and 20"], [4]),
    "openai in node": ("with_openai.mjs", [ADDING, "42 and 20"], [4]),
    "anthropic": ("with_anthropic.py", [ADDING, SUMS], [4]),
    **{
        f"agents {api}": (
            "with_agents_sdk.py",
            [CALL.format("transfer_to_adder", "{}"), ADDING, SUMS],
            [2, 4],  # A hand-off changes the instructions and the tools.
        )
        for api in ("responses", "chat_completions")
    },
    **{
        f"langgraph {api}": ("with_langgraph.py", [ADDING, "42 and 20"], [4])
        for api in ("openai", "responses", "anthropic")
    },
    **{
        f"pydantic_ai {api}": (
            "with_pydantic_ai.py",
            [ADDING, CALL.format("final_result", SUMS)],
            [4],
        )
        for api in ("openai", "openai-chat", "anthropic")
    },
}


@pytest.mark.long
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"], ids=["plain", "reasoning"])
@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("client", CLIENTS)
async def test_an_agent_runs_unchanged_and_each_conversation_is_one_sequence(
    tmp_path, roomy, client, mode, thought, record_property
):
    program, script, segments = CLIENTS[client]
    if program.endswith(".mjs"):
        command = ["node", shutil.copy(HERE / program, INSTALLED)]
    else:
        command = [
            sys.executable if client == "openai" else INSTALLED / "bin/python",
            HERE / program,
        ]
    model = ScriptedModel(roomy, [thought + reply for reply in script], constrained=True)
    template = TEMPLATE + "{# </think> #}" * bool(thought)
    async with endpoint(tmp_path, roomy, model, chat_template=template) as mesh:
        episode, claim = mesh.begin(), await mesh.claim()
        environment = os.environ | {
            "OPENAI_BASE_URL": claim.base_url,
            "OPENAI_API_KEY": claim.api_key,
            "ANTHROPIC_BASE_URL": claim.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": claim.api_key,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
        }
        arguments = *command, mode, client.split()[-1]
        process = await asyncio.create_subprocess_exec(*arguments, env=environment, stdout=-1)
        assert (await process.communicate())[0] == b"42 and 20\n"
        await mesh.finish(claim)
        sequences = (await episode).sequences
    assert [len(sequence.segments) for sequence in sequences] == segments
    assert "<tool_response>42</tool_response>\n<tool_response>20<" in model.prompts[-1]
    constrained = sum(bool(request.grammar) for request in model.requests)
    figures = f"{len(script)} calls, {constrained} constrained, in {len(sequences)} sequences"
    record_property("figures", figures)

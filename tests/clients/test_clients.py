"""Other people's clients, against the endpoint. `make check-clients` installs and runs them."""

import asyncio
import os
import shutil
import sys

import pytest

from tests.support.agents import ScriptedModel
from tests.support.builders import ROOT
from tests.support.endpoints import endpoint

HERE, INSTALLED = ROOT / "tests/clients", ROOT / ".venv-clients"
CALL = '<tool_call>{{"name":"add",  "arguments":{{"b":{},"a":19}}}}</tool_call>'


@pytest.mark.long
@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("client", ["python", "node", "langchain"])
async def test_a_tool_agent_runs_unchanged_as_one_sequence(
    tmp_path, roomy, client, mode, record_property
):
    command = {
        "python": [sys.executable, HERE / "with_openai.py"],
        "node": ["node", shutil.copy(HERE / "with_openai.mjs", INSTALLED)],
        "langchain": [INSTALLED / "bin/python", HERE / "with_langchain.py"],
    }[client]
    model = ScriptedModel(roomy, [CALL.format(23) + CALL.format(1), "42 and 20"])
    async with endpoint(tmp_path, roomy, model) as mesh:
        episode, claim = mesh.begin(), await mesh.claim()
        environment = os.environ | {
            "OPENAI_BASE_URL": claim.base_url,
            "OPENAI_API_KEY": claim.api_key,
        }
        process = await asyncio.create_subprocess_exec(*command, mode, env=environment, stdout=-1)
        assert (await process.communicate())[0] == b"42 and 20\n"
        await mesh.finish(claim)
        (sequence,) = (await episode).sequences
    assert "<tool_response>42</tool_response>\n<tool_response>20<" in model.prompts[1]
    record_property(
        "figures", f"{len(model.requests)} calls, one sequence of {len(sequence.segments)} segments"
    )

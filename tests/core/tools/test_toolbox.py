import asyncio
import json
import sys
from contextlib import asynccontextmanager
from types import ModuleType

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from groupmesh.config import Config
from groupmesh.errors import UserError
from groupmesh.local.ports import Ports, is_listening
from groupmesh.local.supervisor import Supervisor
from groupmesh.tools import ToolCall
from groupmesh.tools.parsing import Malformed
from groupmesh.tools.tool import Scene
from groupmesh.tools.toolbox import Toolbox
from groupmesh.v1 import events_pb2 as pb
from tests.support.builders import ROOT, settings

SERVER = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
TOOLS = '''
import dataclasses, threading
from typing import Literal

_gate = threading.Event()

@dataclasses.dataclass
class Guest:
    age: int

def book(guests: list[Guest], room: Literal["a", "b"] = "a", json: bool = False):
    """Books a room.

    Args:
        guests: Who is coming.
    """
    return {"ages": [guest.age for guest in guests], "room": room}

async def echo(text: str, times: int = 1):
    return text * times

def fail(how: str):
    raise {"exit": SystemExit(3), "value": ValueError("no")}[how]

def wait():
    return _gate.wait(60)

async def wait_in_disguise():
    return _gate.wait(60)

def release():
    _gate.set()

class Counter:
    def __init__(self, step):
        self.step = step
    def reset(self, start):
        self.count = start
        return f"At {start}."
    def advance(self) -> int:
        """Counts on."""
        self.count += self.step
        return self.count
    def get_reward(self):
        return self.count
'''
VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Checker(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.truths = {}
    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = kwargs["create_kwargs"]["ground_truth"]
        return instance_id, response
    async def execute(self, instance_id, parameters, **kwargs):
        right = parameters["answer"] == self.truths[instance_id]
        text = f"{self.config['greeting']} {right}, {len(self.truths)} open"
        return ToolResponse(text=text), float(right), {"tries": 1}
    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]
"""
VERL_YAML = """
tools:
  - class_name: checks.Checker
    config: {type: native, greeting: Well}
    tool_schema:
      type: function
      function:
        name: check
        description: Checks an answer.
        parameters: {type: object, properties: {answer: {type: string}}, required: [answer]}
  - class_name: verl.tools.mcp_base_tool.MCPBaseTool
    config: {type: mcp}
    mcp: {mcp_servers_config_path: servers.json, tool_selected_list: [tide]}
"""


@pytest.fixture
def toolbox(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)

    @asynccontextmanager
    async def start(tools="tools.py", row=None, **dotted):
        config = Config.model_validate(
            settings(tools=tools, **dotted), context={"folder": tmp_path}
        )
        box = await Toolbox.start(config.tools, config.tool_calls)
        try:
            async with box.open(Scene(row or {"prompt": []})) as opened:
                yield box, lambda name, **arguments: opened.use(ToolCall(name, arguments))
        finally:
            await box.close()

    return start


async def test_hints_and_docstrings_give_the_schema_and_the_types(toolbox):
    async with toolbox() as (box, use):
        spec = box.specs["book"]
        assert spec.description == "Books a room." and spec.parameters["required"] == ["guests"]
        assert spec.parameters["properties"]["guests"]["description"] == "Who is coming."
        assert (
            await use("book", guests=[{"age": 7}], json=True)
        ).output == '{"ages": [7], "room": "a"}'
        as_text = ToolCall("echo", {"text": "12", "times": "2"})
        assert box.typed(as_text).arguments == {"text": "12", "times": 2}


async def test_whatever_goes_wrong_is_an_observation_with_its_kind(toolbox):
    async with toolbox(tool_calls={"timeout": 0.2, "max_output": 60}) as (box, use):
        async with box.open(Scene({})) as opened:
            late, broken = opened.use(ToolCall("release", {}), 16), opened.use(Malformed("why"))
        for call, outcome, text in [
            (broken, pb.TOOL_OUTCOME_MALFORMED, "why"),
            (late, pb.TOOL_OUTCOME_TOO_MANY, "at most 16"),
            (use("ecko"), pb.TOOL_OUTCOME_UNKNOWN_TOOL, "no tool"),
            (use("echo", text=1), pb.TOOL_OUTCOME_BAD_ARGUMENTS, "text: 1 is not of type"),
            (use("echo", text="", tims=1), pb.TOOL_OUTCOME_BAD_ARGUMENTS, "tims"),
            (use("fail", how="value"), pb.TOOL_OUTCOME_FAILED, "ValueError: no"),
            (use("fail", how="exit"), pb.TOOL_OUTCOME_FAILED, "SystemExit"),
            (use("wait"), pb.TOOL_OUTCOME_TIMEOUT, "within 0.2 s"),
        ]:
            result = await call
            assert result.outcome == outcome and text in result.output
        long = await use("echo", text="ab", times=100)
        assert long.truncated and long.output == f"{'ab' * 15}[140 characters left out]{'ab' * 15}"


async def test_blocking_tools_stall_no_other_call(toolbox):
    async with toolbox([{"name": "tools.py", "blocking": True}]) as (_, use):
        waits = [use(name) for name in ("wait", "wait_in_disguise") * 50]
        *results, _ = await asyncio.gather(*waits, use("release"))
        assert {result.output for result in results} == {"true"}


async def test_each_episode_has_its_own_environment(toolbox):
    entry = {"name": "tools.py:Counter", "options": {"step": 2}}
    async with toolbox(entry, {"start": 10, "other": 1}) as (box, use):
        assert list(box.specs) == ["advance"]
        async with box.open(scene := Scene({"start": 0})) as opened:
            await opened.use(ToolCall("advance", {}))
        assert [r.output for r in await asyncio.gather(use("advance"), use("advance"))] == [
            "12",
            "14",
        ]
    assert (scene.observations, scene.rewards) == (["At 0."], [2])


async def test_verls_yaml_runs_its_class_and_its_mcp_server(toolbox, tmp_path):
    (tmp_path / "checks.py").write_text(VERL_TOOL)
    (tmp_path / "verl.yaml").write_text(VERL_YAML)
    servers = {"mcpServers": {"tides": {"command": SERVER[0], "args": SERVER[1:]}}}
    (tmp_path / "servers.json").write_text(json.dumps(servers))
    given = {"tools_kwargs": {"check": {"create_kwargs": {"ground_truth": "42"}}}}
    async with toolbox("verl.yaml", {"prompt": [], "extra_info": given}) as (box, use):
        assert list(box.specs) == ["check", "tide"]
        await use("check", answer="41")
        result = await use("check", answer="42")
        assert (result.output, result.reward, result.metrics) == (
            "Well True, 1 open",
            1,
            {"tries": 1},
        )
        for port in ("nowhere", "crash"):
            assert (await use("tide", port=port)).outcome == pb.TOOL_OUTCOME_FAILED
        assert (await use("tide", port="Brest")).output == "Brest: noon"


async def test_an_mcp_server_over_http(toolbox, tmp_path):
    ports, supervisor = Ports(), Supervisor(tmp_path)
    address = ports.reserve()
    supervisor.start("mcp", [*SERVER, address.rpartition(":")[2]])
    try:
        supervisor.wait_until(lambda: is_listening(address))
        entry = {"name": "mcp", "options": {"url": f"http://{address}/mcp", "only": "tide"}}
        async with toolbox(entry) as (box, use):
            assert list(box.specs) == ["tide"]
            assert (await use("tide", port="潮")).output == "潮: noon"
    finally:
        supervisor.stop_all()


@pytest.fixture
async def with_sessions(toolbox):
    """An MCP server of 2025, which has sessions. Each tool answers with its own arguments."""
    sessions = []
    shape = {"inputSchema": {"type": "object"}}
    typed = {"name": "typed", "outputSchema": {"type": "object"}}
    # An empty cursor leads to the second page, and must not lead there for ever.
    pages = {None: [{"name": "say"} | shape], "": [typed | shape]}

    async def answer(request):
        given = await request.json()
        method, params = given["method"], given.get("params") or {}
        if method == "initialize":
            sessions.append(f"s{len(sessions)}")
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "old", "version": "1"}}
            reply = {"result": about | {"protocolVersion": "2025-06-18"}}
        elif request.headers.get("Mcp-Session-Id") not in sessions[-1:]:
            return web.Response(status=404)
        elif "id" not in given:
            return web.Response(status=202)
        elif method == "tools/list":
            reply = {"result": {"tools": pages[params.get("cursor")], "nextCursor": ""}}
        else:
            reply = params["arguments"]
        event = json.dumps({"jsonrpc": "2.0", "id": given["id"]} | reply)
        headers = {"Mcp-Session-Id": sessions[-1], "Content-Type": "text/event-stream"}
        return web.Response(text=f"data: {event}\n\n", headers=headers)

    app = web.Application(client_max_size=2**22)
    app.router.add_post("/mcp", answer)
    async with TestServer(app) as server:
        entry = {"name": "mcp", "options": {"url": str(server.make_url("/mcp"))}}
        async with toolbox(entry) as (box, use):
            yield box, use, sessions


async def test_every_page_of_mcp_tools_and_every_kind_of_result(with_sessions):
    box, use, _ = with_sessions
    assert list(box.specs) == ["say", "typed"]
    link = {"type": "resource_link", "name": "log", "uri": "file:///log"}
    blob = {"type": "resource", "resource": {"uri": "file:///log", "blob": "AA=="}}
    audio = {"type": "audio", "mimeType": "audio/wav", "data": "AA=="}
    screenshot = {"type": "image", "mimeType": "image/png", "data": "A" * 2**21}
    for result, shown in [
        ({"content": []}, ""),
        ({"content": [{"type": "text", "text": ""}]}, ""),
        ({"content": [], "structuredContent": {"é": 1}}, '{"é": 1}'),
        ({"content": [link, blob, audio]}, "file:///log\n[resource left out]\n[audio left out]"),
        ({"content": [screenshot]}, "[image left out]"),
        ({"content": [{"type": "text", "text": "no"}], "isError": True}, "Error: no"),
    ]:
        assert (await use("say", result=result)).output == shown


async def test_a_failed_mcp_call_keeps_the_shared_session(with_sessions):
    _, use, sessions = with_sessions
    assert "busy" in (await use("say", error={"code": -32000, "message": "busy"})).output
    await use("typed", result={"content": []})
    assert (await use("say", result={"content": 1})).outcome == pb.TOOL_OUTCOME_FAILED
    assert (await use("say", result={"content": []})).outcome == pb.TOOL_OUTCOME_OK
    assert len(sessions) == 1


async def test_an_expired_mcp_session_is_made_again(with_sessions):
    _, use, sessions = with_sessions
    sessions.append("another")
    assert (await use("say", result={"content": []})).outcome == pb.TOOL_OUTCOME_FAILED
    assert (await use("say", result={"content": []})).outcome == pb.TOOL_OUTCOME_OK


async def test_an_old_mcp_package_is_named(toolbox, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", ModuleType("mcp"))
    with pytest.raises(UserError, match=r"mcp>=2\.4"):
        async with asyncio.timeout(10), toolbox({"name": "mcp", "options": {"command": SERVER}}):
            pass


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("tools.py:ecko", "Did you mean 'echo'"),
        ("tools.py:Counter", "missing a required argument: 'step'"),
        ("bare.py", "'x' of f needs a type hint"),
        (["tools.py", "tools.py:echo"], "two tools are called 'echo'"),
        ("absent.yaml", "No such file"),
        ({"name": "mcp", "options": {"command": ["/no/such/program"]}}, "does not answer"),
    ],
)
async def test_mistakes_are_named(toolbox, tmp_path, tools, message):
    (tmp_path / "bare.py").write_text("def f(x): pass")
    with pytest.raises(UserError, match=message):
        async with toolbox(tools):
            pass

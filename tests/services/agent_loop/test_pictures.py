"""Images and video that come in the middle of an episode."""

import json
import sys

import openai
import pytest

from groupmesh.media.marks import marks_in
from groupmesh.media.urls import data_url
from groupmesh.vision.patches import places_of
from tests.support.agents import ScriptedModel, Worker
from tests.support.builders import ROOT
from tests.support.chat_servers import scripted_chat_server
from tests.support.endpoints import endpoint
from tests.support.vision import Gallery, noise, saved

TOOLS = '''
from tests.support.vision import noise

def look(side: int) -> list:
    """Takes a picture."""
    return ["x" * 300, noise(1, side, side)]

def watch() -> dict:
    """Films."""
    return {"type": "video", "video": [noise(n) for n in range(4)]}

def quote(text: str) -> list:
    """Returns what only describes a picture."""
    return [text, {"type": "image", "url": "cat.png"}, {"type": "video", "path": ["a", 1]}]
'''
VERL = """
from groupmesh.verl import BaseTool, ToolResponse
from tests.support.vision import noise

class Zoom(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text="Closer", image=[noise(2)]), 0.0, {}
"""
AGENTS = """
from groupmesh.agents import AgentLoop, register
from tests.support.vision import noise

@register("shows")
class Shows(AgentLoop):
    async def run(self, episode):
        reply = await episode.chat()
        episode.messages += [reply.message, {"role": "user", "content": [noise(3), "And this?"]}]
        episode.messages.append((await episode.chat()).message)
        await episode.chat([*episode.messages, {"role": "user", "content": "Sure?"}])
"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
async def worker(serve, tmp_path, tiny_vision):
    (tmp_path / "tools.py").write_text(TOOLS)
    worker = Worker(serve, tmp_path, tiny_vision("qwen2_vl"))
    worker.gallery = Gallery(tiny_vision("qwen2_vl"), tmp_path / "run/media")
    yield worker
    await worker.close()


def counts(episode):
    (sequence,) = episode.sequences
    return [[media.count for media in segment.media] for segment in sequence.segments]


def outputs(episode):
    return [event.tool_use.output for event in episode.events]


async def test_a_tools_pictures_follow_its_text_and_shortening_spares_them(worker):
    script = [call("look", side=84) + call("watch"), "Done"]
    await worker.start(script, tools=["tools.py:look", "tools.py:watch"], tool_calls__max_output=40)
    episode = await worker.episode(f"{worker.gallery.image(5)}What?")
    assert counts(episode) == [[4], [], [9, 8], []]
    request = worker.model.requests[-1]
    assert [media.video for media in request.media] == [False, False, True]
    places = [place for found in places_of(request.token_ids, request.media) for place in found]
    assert worker.model.chat.decode([request.token_ids[p] for p in places], special=True) == (
        "<|image_pad|>" * 13 + "<|video_pad|>" * 8
    )
    assert "left out]" in outputs(episode)[0] and request.media_uri.endswith("/run/media")


async def test_a_turn_that_does_not_fit_is_dropped_with_its_image(worker):
    script = [call("look", side=56), call("look", side=900), "Never asked"]
    await worker.start(script, tools="tools.py:look")
    episode = await worker.episode()
    assert counts(episode) == [[], [], [4], []] and len(worker.model.requests) == 2
    pad = worker.model.chat.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    assert sum(list(s.token_ids).count(pad) for s in episode.sequences[0].segments) == 4


async def test_text_never_becomes_a_picture(worker):
    mark = worker.gallery.image(5)
    await worker.start([call("quote", text=mark), "Done"], tools="tools.py:quote")
    episode = await worker.episode(f"<|image_pad|>{mark}")
    assert counts(episode) == [[4], [], [], []]
    assert "cat.png" in outputs(episode)[0] and not marks_in(outputs(episode)[0])


async def test_verls_tools_and_mcp_servers_return_images(worker):
    (worker.folder / "zoom.py").write_text(VERL)
    schema = {"type": "function", "function": {"name": "zoom"}}
    entries = [{"class_name": "zoom.Zoom", "config": {}, "tool_schema": schema}]
    (worker.folder / "tools.yaml").write_text(json.dumps({"tools": entries}))
    command = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
    tools = ["tools.yaml", {"name": "mcp", "options": {"command": command}}]
    png = saved(noise(0, 2, 2)).hex()
    await worker.start([call("zoom") + call("chart", png=png), "Done"], tools=tools)
    episode = await worker.episode()
    assert counts(episode)[2] == [4, 4]
    assert [text.partition("<image:")[0] for text in outputs(episode)] == ["Closer", "The chart:"]


async def test_an_agent_shows_its_own_image_and_keeps_one_sequence(worker):
    (worker.folder / "agents.py").write_text(AGENTS)
    await worker.start(["a", "b", "c"], rollout__agents="agents.py", rollout__agent="shows")
    assert counts(await worker.episode()) == [[], [], [4], [], [], []]


async def test_an_unknown_mark_fails_its_episode(worker):
    await worker.start([])
    assert "no image is stored as 000" in (await worker.episode(f"<image:{'0' * 64}>")).reward.error


async def test_a_text_model_is_told_that_an_image_was_left_out(serve, tmp_path, roomy):
    (tmp_path / "tools.py").write_text(TOOLS)
    worker = await Worker(serve, tmp_path, roomy).start(
        [call("look", side=56), "Done"], tools="tools.py:look"
    )
    assert outputs(await worker.episode())[0].endswith("x[image left out]")
    await worker.close()


async def test_an_outside_agent_sends_an_image_through_the_endpoint(tmp_path, tiny_vision):
    folder = tiny_vision("qwen2_vl")
    async with endpoint(tmp_path, folder, ScriptedModel(folder, ["ok"])) as mesh:
        episode, held = mesh.begin(), await mesh.claim()
        async with openai.AsyncOpenAI(base_url=mesh.base_url, api_key=held.api_key) as client:

            def ask(url):
                content = [{"type": "image_url", "image_url": {"url": url}}]
                messages = [{"role": "user", "content": content}]
                return client.chat.completions.create(model="m", messages=messages)

            noise(0).save(tmp_path / "private.png")
            with pytest.raises(openai.BadRequestError, match="only a dataset's file"):
                await ask(str(tmp_path / "private.png"))
            await ask(data_url(noise(1, 1300, 1300)))
        await mesh.finish(held)
        assert counts(await episode) == [[1225], []]


async def test_a_chat_server_is_sent_the_pixels(worker, serve):
    text = f"See {worker.gallery.image(5)}"
    async with scripted_chat_server(["A cat"]) as server:
        settings = {"engine__kind": "openai", "engine__urls": server.url}
        assert (await (await worker.start([], **settings)).episode(text)).response == "A cat"
    said, shown = server.bodies[0]["messages"][0]["content"]
    assert (said["text"], shown["image_url"]["url"]) == ("See ", data_url(noise(5)))

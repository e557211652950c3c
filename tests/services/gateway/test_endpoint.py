"""An agent that knows only the OpenAI SDK, and what is recorded of it."""

import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh.agents import outputs
from groupmesh.episodes import claim_episodes
from groupmesh.models.chat import ChatFormat
from tests.support.agents import ScriptedModel
from tests.support.endpoints import endpoint
from tests.support.models import TURN_END

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = (
    'Well.<tool_call>{"name":"add",  "arguments":{"b":2,"a":"é"}}</tool_call>'
    '<tool_call>{"name":"add"}</tool_call>'
)


@pytest.fixture
async def start(tmp_path, roomy):
    async with AsyncExitStack() as stack:

        async def start(script=lambda _: "ok", **dotted):
            mesh = await stack.enter_async_context(
                endpoint(tmp_path, roomy, ScriptedModel(roomy, script), **dotted)
            )
            mesh.episode = mesh.begin()
            if dotted.get("rollout__agent") != "command":
                mesh.held = await mesh.claim()
                mesh.client = await stack.enter_async_context(
                    openai.AsyncOpenAI(base_url=mesh.base_url, api_key=mesh.held.api_key)
                )
                mesh.chat = lambda messages=HI, **more: mesh.client.chat.completions.create(
                    model="m", messages=messages, **more
                )
            return mesh

        yield start


async def ended(mesh, **fields):
    await mesh.finish(mesh.held, **fields)
    return await mesh.episode


async def test_a_conversation_is_one_sequence_of_the_sampled_ids_though_arguments_were_rewritten(
    start, roomy
):
    odd = [*ChatFormat(roomy).tokenizer.convert_tokens_to_ids(["a", "b"]), TURN_END]
    mesh = await start([CALLS, odd, "bye"])
    first = (await mesh.chat(tools=TOOLS)).choices[0]
    assert (first.finish_reason, first.message.content, len(first.message.tool_calls)) == (
        "tool_calls",
        "Well.",
        2,
    )
    said = first.message.model_dump()
    said["tool_calls"][0]["function"]["arguments"] = json.dumps({"a": "é", "b": 2}, indent=1)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in said["tool_calls"]
    ]
    await mesh.restart_gateway()
    second = await mesh.chat(messages := [*HI, said, *results], tools=TOOLS)
    parts = [{"role": "user", "content": [{"type": "text", "text": "More"}]}]
    await mesh.chat([*messages, second.choices[0].message, *parts], tools=TOOLS)
    (output,) = outputs(episode := await ended(mesh, reward=0.5))
    trained = [
        token for token, on in zip(output.response_ids, output.response_mask, strict=True) if on
    ]
    encode = mesh.model.chat.encode_text
    assert trained == [*encode(CALLS), TURN_END, *odd, *encode("bye"), TURN_END]
    assert (episode.agent_reward, episode.response, second.usage.completion_tokens) == (
        0.5,
        "bye",
        3,
    )


async def test_rewritten_history_and_a_sub_agent_start_other_sequences(start):
    mesh = await start()
    reply = (await mesh.chat()).choices[0].message
    await mesh.chat([{"role": "system", "content": "You are a helper."}, *HI])
    await mesh.chat([*HI, {"role": "assistant", "content": "summary"}, *HI])
    await mesh.chat([*HI, reply, *HI])
    assert [len(sequence.segments) for sequence in (await ended(mesh)).sequences] == [4, 2, 2]


async def test_a_stream_adds_up_and_a_stop_string_ends_what_is_trained(start):
    mesh = await start([CALLS, "Act: go\nObservation: made up"])
    async with mesh.client.chat.completions.stream(
        model="m", messages=HI, tools=[], stream_options={"include_usage": True}
    ) as stream:
        whole = await stream.get_final_completion()
    assert whole.choices[0].message.content == CALLS and whole.usage.prompt_tokens == 8
    stopped = (await mesh.chat(stop=["\nObservation"])).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("Act: go", "stop")
    assert (
        mesh.model.chat.decode(outputs(await ended(mesh))[1].response_ids) == "Act: go\nObservation"
    )


async def test_a_retry_makes_no_second_sample_and_a_fresh_request_does(start):
    mesh = await start()
    first = await mesh.chat()
    assert (await mesh.chat(extra_headers={"X-Stainless-Retry-Count": "1"})).id == first.id
    keyed = await asyncio.gather(
        *(mesh.chat(extra_headers={"Idempotency-Key": "k"}) for _ in range(2))
    )
    assert keyed[0].id == keyed[1].id != (await mesh.chat()).id
    assert len((await ended(mesh)).sequences) == len(mesh.model.requests) == 3


async def test_finishing_twice_is_harmless_and_with_no_call_is_an_error(start):
    mesh = await start()
    assert "without a reply" in (await ended(mesh, reward=1)).reward.error
    await mesh.finish(mesh.held, reward=2)
    with pytest.raises(openai.AuthenticationError):
        await mesh.chat()


async def test_an_abandoned_episode_expires_and_is_offered_again_from_nothing(start):
    mesh = await start(external={"idle_seconds": 2})
    await mesh.chat()

    def work():
        episode = next(claim_episodes(mesh.worker))
        with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            client.chat.completions.create(model="m", messages=episode.messages)
        return episode.finish(answer=episode.row["ground_truth"])

    assert await asyncio.to_thread(work)
    episode = await mesh.episode
    assert (len(episode.sequences), episode.response) == (1, "Z")
    with pytest.raises(AioRpcError) as caught:
        await mesh.finish(mesh.held)
    assert caught.value.code() == StatusCode.NOT_FOUND


async def test_what_is_not_honoured_is_refused_by_name(start):
    mesh = await start(rollout__max_turns=1)
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for parameter, given in [
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("n", {"n": 2}),
        ("temperature", {"temperature": 0}),
        ("top_k", {"extra_body": {"top_k": 3}}),
        ("messages.0.content", {"messages": image}),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            await mesh.chat(**given)
        assert caught.value.param == parameter
    assert (await mesh.chat(temperature=1, n=1, max_tokens=1)).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError) as caught:
        await mesh.chat()
    assert caught.value.code == "context_length_exceeded"


async def test_bad_keys_and_bodies_get_their_statuses(start):
    mesh = await start()
    key, good = mesh.held.api_key, json.dumps({"messages": HI})
    prefix, address, signature, secret = key.split("-")
    elsewhere = "-".join([prefix, address[:-2] + "00", signature, secret])
    async with aiohttp.ClientSession() as http:
        for token, body, status in [
            ("", good, 401),
            (key[:-1] + "x", good, 401),
            (elsewhere, good, 401),
            ("ep-", good, 401),
            (key, "{", 400),
            (key, "[" * 100_000, 400),
            (key, json.dumps({"messages": [{"role": []}]}), 400),
            (key, " " * 2**24 + good, 413),
        ]:
            headers = {"Authorization": f"Bearer {token}"}
            async with http.post(
                f"{mesh.base_url}/chat/completions", data=body, headers=headers
            ) as reply:
                assert reply.status == status and (await reply.json())["error"]["message"]
    assert [model.id async for model in mesh.client.models.list()] and not mesh.model.requests


@pytest.mark.parametrize(
    ("ending", "answer", "error"),
    [
        ("print(text.upper())", "OK", ""),
        ("raise SystemExit('no luck')", "ok", "exited with 1: no luck"),
        ("raise SystemExit('x' * 600 + '\\nthe cause')", "ok", "exited with 1: the cause"),
    ],
)
async def test_a_command_gets_the_task_and_the_endpoint(start, tmp_path, ending, answer, error):
    (tmp_path / "agent.py").write_text(
        "import openai\nmessages = [{'role': 'user', 'content': input()}]\n"
        "reply = openai.OpenAI().chat.completions.create(model='m', messages=messages)\n"
        f"text = reply.choices[0].message.content\n{ending}"
    )
    mesh = await start(rollout__agent="command", external={"command": ["python", "agent.py"]})
    episode = await mesh.episode
    assert episode.response == answer and episode.reward.error.endswith(error)
    assert mesh.model.prompts == ["<s>u:hi<|end|>a:"] and bool(episode.reward.error) == bool(error)

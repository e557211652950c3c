"""An agent that knows only the OpenAI SDK, and what is recorded of it."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import openai
import pytest
from aiohttp import web
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh.agents import outputs
from groupmesh.config import Config
from groupmesh.episodes import claim_episodes
from groupmesh.models.chat import ChatFormat
from groupmesh.rpc.chat_server import ChatServerError
from groupmesh.server.access import ADMIN
from groupmesh.server.serving import start_server
from groupmesh.v1.runs_pb2 import GetRunResponse
from groupmesh.v1.runs_pb2_grpc import RunServiceServicer
from groupmesh_services.gateway.latest_policy import LatestPolicy
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import Gateway
from groupmesh_services.reward.judge import ServerOracle
from groupmesh_services.server.apis import CHAT_COMPLETIONS
from tests.support.agents import ScriptedModel
from tests.support.builders import settings
from tests.support.chat_servers import scripted_chat_server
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
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("n", {"n": 0}),
        ("presence_penalty", {"presence_penalty": 1}),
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


async def test_openais_defaults_are_taken_and_its_null_fields_are_sent(start):
    mesh = await start()
    defaults = {"modalities": ["text"], "service_tier": "auto", "verbosity": "medium"}
    recent = {"prompt_cache_options": {"ttl": "30m"}}  # Older clients have no argument for it.
    reply = await mesh.chat(top_logprobs=0, extra_body=recent, **defaults)
    assert reply.choices[0].message.to_dict()["refusal"] is None
    stream = await mesh.chat(stream=True, stream_options={"include_usage": True})
    *others, last = [chunk.to_dict()["usage"] async for chunk in stream]
    assert last["completion_tokens"] and not any(others)


async def test_a_reply_that_is_cut_off_after_a_call_says_so(start):
    mesh = await start([CALLS + "and on"])
    most = len(mesh.model.chat.encode_text(CALLS))
    (choice,) = (await mesh.chat(tools=TOOLS, max_tokens=most)).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 2)


async def test_a_served_run_never_repeats_a_calls_id_and_takes_a_top_p_of_zero(tmp_path, roomy):
    model = ScriptedModel(roomy, lambda _: CALLS)
    config = Config.model_validate(settings(roomy), context={"folder": tmp_path})

    class Runs(RunServiceServicer):
        async def GetRun(self, request, context):
            return GetRunResponse(run={"config_json": config.model_dump_json()})

    gateway = SimpleNamespace(
        charge_to=lambda *_: None,
        generate=lambda request, write, *_: model.Generate(request, SimpleNamespace(write=write)),
    )
    given = {"model": "main", "messages": HI, "tools": TOOLS, "top_p": 0, "max_tokens": 200}
    server, port = await start_server("127.0.0.1:0", Runs())
    try:
        latest = LatestPolicy(gateway, f"127.0.0.1:{port}")
        answers = [
            await latest.answer(ADMIN, "", CHAT_COMPLETIONS, given, 100, "") for _ in range(2)
        ]
        replies = [json.loads(text) for answer in answers async for text in answer.read()]
    finally:
        await server.stop(None)
    ids = {call["id"] for reply in replies for call in reply["choices"][0]["message"]["tool_calls"]}
    assert len(ids) == 4
    assert (model.requests[0].sampling.temperature, model.requests[0].sampling.top_p) == (0, 1)


class TestAJudgeAtAUrl:
    async def test_it_retries_any_server_error_and_waits_as_long_as_it_is_asked_to(self):
        script = [529, web.Response(status=429, headers={"retry-after": "0.3"}), "Yes"]
        async with scripted_chat_server(script) as server:
            judge, started = ServerOracle(server.url, "j", None, first_wait=0), time.monotonic()
            try:
                assert await judge.ask(HI, 9) == "Yes" and time.monotonic() - started >= 0.3
            finally:
                await judge.close()

    async def test_it_learns_what_a_reasoning_model_refuses(self, caplog):
        codes = {"max_tokens": "unsupported_parameter", "temperature": "unsupported_value"}

        def script(body):
            for key in codes.keys() & body.keys():
                return web.json_response({"error": {"param": key, "code": codes[key]}}, status=400)
            if body["max_completion_tokens"] > 1:
                return "Yes"
            spent = {"message": {"content": ""}, "finish_reason": "length"}
            return web.json_response({"choices": [spent]})

        async with scripted_chat_server(script) as server:
            judge = ServerOracle(server.url, "j", None)
            try:
                assert await asyncio.gather(judge.ask(HI, 9), judge.ask(HI, 9)) == ["Yes"] * 2
                server.bodies.clear()
                with pytest.raises(ChatServerError, match="max_tokens"):
                    await judge.ask(HI, 1)
            finally:
                await judge.close()
        assert server.bodies == [{"model": "j", "messages": HI, "max_completion_tokens": 1}]
        assert caplog.text.count("refuses temperature=0") == 1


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
        (
            "from os import environ as e; assert e['OPENAI_API_BASE'] == e['OPENAI_BASE_URL']",
            "ok",
            "",
        ),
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


@pytest.mark.parametrize(
    ("own", "setting", "is_ours"),
    [("", None, True), ("mine", None, False), ("mine", True, True), ("", False, False)],
)
async def test_a_commands_own_anthropic_key_is_left_alone_unless_the_config_says_otherwise(
    start, tmp_path, monkeypatch, own, setting, is_ours
):
    for name in ("AUTH_TOKEN", "BASE_URL"):
        monkeypatch.delenv(f"ANTHROPIC_{name}", raising=False)
    monkeypatch.setenv("ANTHROPIC_API_KEY", own)
    (tmp_path / "agent.py").write_text(
        "import os, urllib.request as web\nkey = os.environ['ANTHROPIC_API_KEY']\n"
        "url = os.environ['OPENAI_BASE_URL'] + '/responses'\n"
        "headers = {'X-Api-Key': os.environ['OPENAI_API_KEY']}\n"
        'web.urlopen(web.Request(url, b\'{"input": "hi"}\', headers))\n'
        "print(key.startswith('ep-'), url == f\"{os.getenv('ANTHROPIC_BASE_URL')}/v1/responses\")"
    )
    external = {"command": ["python", "agent.py"], "anthropic": setting}
    mesh = await start(rollout__agent="command", external=external)
    assert (await mesh.episode).response == f"{is_ours} {is_ours}"


async def test_a_served_run_streams_several_choices_and_ends_each_at_its_stop(
    tmp_path, roomy, serve
):
    config = Config.model_validate(settings(roomy), context={"folder": tmp_path})

    class Runs(RunServiceServicer):
        async def GetRun(self, request, context):
            return GetRunResponse(run={"config_json": config.model_dump_json()})

    model, pool = ScriptedModel(roomy, lambda _: "xy! and on"), Pool(Router())
    model.pause_after = 3
    pool.add((await serve(model))[0])
    latest = LatestPolicy(Gateway(pool), (await serve(Runs()))[0])
    given = {"model": "main", "messages": HI, "n": 2, "stop": "!", "stream": True, "seed": 1}
    try:
        answer = await latest.answer(ADMIN, "", CHAT_COMPLETIONS, given, 100, "")
        events = "".join([text async for text in answer.read()])
        await model.cancelled.wait()
    finally:
        await pool.close()
    assert events.count('{"content": "y"}') == events.count('"finish_reason": "stop"') == 2
    assert "!" not in events and model.requests[0].seed != model.requests[1].seed


async def test_a_command_that_crashes_on_a_reply_that_was_cut_off_is_scored(start, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import openai\nassert openai.OpenAI().responses.create(input='hi').status == 'completed'"
    )
    external = {"command": ["python", "agent.py"]}
    mesh = await start(rollout__agent="command", external=external, rollout__turn_length=1)
    episode = await mesh.episode
    assert (episode.response, episode.reward.error) == ("o", "")

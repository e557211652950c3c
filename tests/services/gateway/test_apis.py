"""The three APIs through their makers' SDKs, which check each answer against their own types."""

import asyncio
import json
import re
from contextlib import AsyncExitStack

import aiohttp
import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from groupmesh.agents import conversations, outputs
from groupmesh.errors import UserError
from groupmesh.media.urls import data_url
from tests.support.agents import ScriptedModel
from tests.support.endpoints import endpoint
from tests.support.vision import noise

HI = [{"role": "user", "content": "hi"}]
NUMBER = {
    "type": "object",
    "properties": {"a": {"type": "integer"}},
    "required": ["a"],
    "additionalProperties": False,
}
ADD = {"name": "add", "description": "Adds.", "parameters": NUMBER}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
SCRIPT = [f"<think>Hm.</think>\nWell.\n{CALL}\n{CALL}", "<think>So.</think>It is 2.", "Bye"]


@pytest.fixture
async def start(tmp_path, roomy):
    async with AsyncExitStack() as stack:

        async def start(script=lambda _: "ok", folder=roomy, **dotted):
            model = ScriptedModel(folder, script, constrained=True)
            mesh = await stack.enter_async_context(endpoint(tmp_path, folder, model, **dotted))
            episode, mesh.held = mesh.begin(), await mesh.claim()
            options = {"api_key": mesh.held.api_key, "_strict_response_validation": True}
            mesh.openai, mesh.anthropic = [
                await stack.enter_async_context(client)
                for client in (
                    openai.AsyncOpenAI(base_url=mesh.base_url, **options),
                    anthropic.AsyncAnthropic(base_url=mesh.base_url[:-3], **options),
                )
            ]

            async def ended():
                await mesh.finish(mesh.held)
                return await episode

            mesh.ended = ended
            mesh.chat = lambda messages=HI, model="m", **more: mesh.openai.chat.completions.create(
                model=model, messages=messages, **more
            )
            return mesh

        yield start


async def with_chat(mesh, streams):
    """It drops the reasoning, as most frameworks do."""
    messages, said = [{"role": "system", "content": "Be kind."}, *HI], []
    for _ in SCRIPT:
        given = {"messages": messages, "tools": [{"type": "function", "function": ADD}]}
        if streams:
            state = ChatCompletionStreamState()
            async for chunk in await mesh.chat(stream=True, **given):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot.choices[0].message
        else:
            reply = (await mesh.chat(**given)).choices[0].message
        said.append((getattr(reply, "reasoning_content", ""), reply.content))
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "2"} for c in reply.tool_calls or ()
        ]
        messages += [reply.model_dump(include={"role", "content", "tool_calls"}), *(results or HI)]
    return said


async def with_responses(mesh, streams, by_id=False):
    items, said, more = list(HI), [], {}
    for _ in SCRIPT:
        given = {"model": "m", "input": items, "instructions": "Be kind.", **more}
        given["tools"] = [{"type": "function", "strict": False, **ADD}]
        counted = await mesh.openai.responses.input_tokens.count(**given)
        if streams:
            async with mesh.openai.responses.stream(**given) as stream:
                events = [event async for event in stream]
                reply = await stream.get_final_response()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            deltas = (event.delta for event in events if event.type == "response.output_text.delta")
            assert "".join(deltas) == reply.output_text
        else:
            reply = await mesh.openai.responses.create(**given)
        assert counted.input_tokens == reply.usage.input_tokens
        thought = "".join(i.content[0].text for i in reply.output if i.type == "reasoning")
        said.append((thought, reply.output_text))
        calls = [item.call_id for item in reply.output if item.type == "function_call"]
        added = [{"type": "function_call_output", "call_id": c, "output": "2"} for c in calls] or HI
        if by_id == "response":
            items, more = added, {"previous_response_id": reply.id}
        else:
            named = [{"type": "item_reference", "id": item.id} for item in reply.output]
            items = [*items, *(named if by_id else reply.output), *added]
    return said


async def with_messages(mesh, streams):
    messages, said = list(HI), []
    for turn in range(len(SCRIPT)):
        system = [f"x-anthropic-billing-header: cch={turn};", "Be kind."]
        given = {
            "model": "m",
            "messages": messages,
            "system": [{"type": "text", "text": text} for text in system],
            "tools": [{"name": "add", "description": "Adds.", "input_schema": NUMBER}],
        }
        counted = await mesh.anthropic.messages.count_tokens(**given)
        if streams:
            async with mesh.anthropic.messages.stream(max_tokens=999, **given) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await mesh.anthropic.messages.create(max_tokens=999, **given)
        assert counted.input_tokens == reply.usage.input_tokens
        assert reply.stop_reason == ("end_turn" if turn else "tool_use")
        texts = (
            "".join(getattr(b, key, "") for b in reply.content) for key in ("thinking", "text")
        )
        said.append(tuple(texts))
        uses = [block.id for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use, "content": "2"} for use in uses]
        messages += [{"role": "assistant", "content": reply.content}]
        messages += [{"role": "user", "content": results or "hi"}]
    return said


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "stream"])
async def test_a_conversation_is_the_same_one_sequence_in_every_api(start, streams):
    sequences = []
    for speak, *more in [
        (with_chat,),
        (with_responses,),
        (with_responses, "response"),
        (with_responses, "item"),
        (with_messages,),
    ]:
        mesh = await start(list(SCRIPT))
        said = await speak(mesh, streams, *more)
        assert said == [("Hm.", "Well."), ("So.", "It is 2."), ("", "Bye")]
        (output,) = outputs(await mesh.ended())
        sequences.append(output.prompt_ids + output.response_ids)
        trained = [t for t, on in zip(output.response_ids, output.response_mask, strict=True) if on]
        assert mesh.model.chat.decode(trained) == "".join(SCRIPT)
    assert all(sequence == sequences[0] for sequence in sequences)


def constrained_requests(mesh):
    chat, named = mesh.chat, {"name": "n", "schema": NUMBER}
    tools = [{"type": "function", "function": ADD}]
    choice = {"type": "function", "function": {"name": "add"}}

    def responses(**more):
        return mesh.openai.responses.create(model="m", input="hi", **more)

    def messages(**more):
        return mesh.anthropic.messages.create(model="m", messages=HI, max_tokens=999, **more)

    flat, theirs = [{"type": "function", **ADD}], [{"name": "add", "input_schema": NUMBER}]
    answers = [
        lambda: chat(response_format={"type": "json_schema", "json_schema": named}),
        lambda: chat(response_format={"type": "json_object"}),
        lambda: responses(text={"format": {"type": "json_schema", **named}}),
        lambda: messages(output_config={"format": {"type": "json_schema", "schema": NUMBER}}),
    ]
    calls = [
        lambda: chat(tools=tools, tool_choice="required"),
        lambda: chat(tools=tools, tool_choice=choice),
        lambda: responses(tools=flat, tool_choice={"type": "function", "name": "add"}),
        lambda: messages(tools=theirs, tool_choice={"type": "any"}),
    ]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    return [
        *((ask, '{"a": 1}', "a") for ask in answers),
        *((ask, CALL, "No.") for ask in calls),
        (lambda: responses(tools=[flat[0] | {"strict": True}]), "No.", CALL.replace("1", "[]")),
        (lambda: chat(tools=tools, parallel_tool_calls=False), CALL, CALL * 2),
        (lambda: messages(tools=theirs, tool_choice=one), CALL, CALL * 2),
    ]


async def test_each_way_to_ask_for_a_constraint_records_its_grammar(start):
    script = []
    mesh = await start(lambda _: script.pop(), rollout__max_turns=99)
    for ask, right, wrong in (cases := constrained_requests(mesh)):
        script[:] = [wrong, right]
        await ask()
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="grammar"):
            await ask()
    episode = await mesh.ended()
    used = [episode.grammars[s.segments[1].sampled.grammar - 1] for s in episode.sequences]
    assert used == [request.grammar for request in mesh.model.requests[::2]]
    assert len(set(episode.grammars)) == len(episode.grammars) < len(cases) == episode.turns


async def test_text_arrives_as_it_is_sampled_and_hanging_up_ends_the_sampling(start):
    mesh = await start(["abcdef"])
    mesh.model.pause_after = 2
    async with mesh.anthropic.messages.stream(model="m", messages=HI, max_tokens=99) as stream:
        assert await anext(stream.text_stream) in ("ab", "abc")
    ending = asyncio.create_task(mesh.ended())
    await asyncio.sleep(0.2)
    mesh.model.proceed.set()
    assert (await ending).response == "abcd"


async def test_a_caller_that_leaves_before_any_reply_leaves_no_sample(start):
    mesh = await start()
    mesh.model.pause_after, asking = 0, asyncio.create_task(mesh.chat())
    while not mesh.model.requests:
        await asyncio.sleep(0.01)
    asking.cancel()
    await mesh.model.cancelled.wait()
    mesh.model.pause_after = None
    await mesh.chat(extra_headers={"X-Stainless-Retry-Count": "1"})
    episode = await mesh.ended()
    assert (len(episode.sequences), episode.turns) == (1, 1)


async def test_a_stop_string_ends_the_sampling(start):
    mesh = await start(["x END and on"])
    mesh.model.pause_after = 5
    reply = await mesh.anthropic.messages.create(
        model="m", messages=HI, max_tokens=99, stop_sequences=["END"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "x ",
        "stop_sequence",
        "END",
    )
    await mesh.model.cancelled.wait()


async def test_choices_share_the_exact_history_and_any_of_them_can_go_on(start, roomy):
    mesh = await start([[68, 69, 2], "x", "y", "z"])  # `ab` as two tokens, which no encoder gives.
    messages = [*HI, (await mesh.chat()).choices[0].message, *HI]
    reply = await mesh.chat(messages, n=2, logprobs=True, top_logprobs=2)
    (token,) = reply.choices[1].logprobs.content
    assert (token.token, token.bytes, token.logprob) == ("y", [121], -1)
    assert [(top.token, top.logprob) for top in token.top_logprobs] == [("y", -1), ("z", -2)]
    await mesh.chat([*messages, reply.choices[1].message, *HI])
    first, second = (await mesh.ended()).sequences
    history = [token for segment in first.segments[:3] for token in segment.token_ids]
    assert list(second.segments[0].token_ids) == history and len(second.segments) == 4
    assert len({request.seed for request in mesh.model.requests}) == 4
    assert not second.segments[1].sampled.top_token_ids


async def test_a_marked_call_is_no_part_of_the_episode_and_samples_as_it_likes(start):
    mesh = await start(
        ["mine", "4/5", "5/5"], external={"untrained_models": "judge"}, rollout__max_turns=1
    )
    await mesh.chat()
    assert (await mesh.chat(model="judge", temperature=0)).choices[0].message.content == "4/5"
    await mesh.openai.responses.create(input="hi", extra_headers={"Groupmesh-Train": "false"})
    with pytest.raises(openai.BadRequestError, match="an untrained call must fit"):
        await mesh.chat([{"role": "user", "content": "x" * 9000}], model="judge")
    episode = await mesh.ended()
    assert (len(episode.sequences), episode.turns, episode.response) == (1, 1, "mine")
    assert [request.sampling.temperature for request in mesh.model.requests] == [1, 0, 1]


async def test_a_prefill_is_continued(start):
    mesh = await start(["ue"])
    messages = [*HI, {"role": "assistant", "content": "Tr"}]
    reply = await mesh.anthropic.messages.create(model="m", messages=messages, max_tokens=9)
    assert reply.content[0].text == "ue" and mesh.model.prompts == ["<s>u:hi<|end|>a:Tr"]


async def test_an_image_is_the_same_in_every_api(start, tiny_vision):
    mesh, url = await start(folder=tiny_vision("qwen2_vl")), data_url(noise(1))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}

    def asking(**part):
        return [{"role": "user", "content": [part]}]

    await mesh.chat(asking(type="image_url", image_url={"url": url}))
    await mesh.openai.responses.create(input=asking(type="input_image", image_url=url))
    await mesh.anthropic.messages.create(
        model="m", max_tokens=9, messages=asking(type="image", source=source)
    )
    first, *others = (sequence.segments[0] for sequence in (await mesh.ended()).sequences)
    assert first.media and others == [first, first]


async def test_every_error_has_its_apis_shape_and_names_what_to_change(start):
    mesh = await start()
    unique = {"type": "json_schema", "schema": {"uniqueItems": True}}
    chat, claude = {"messages": HI, "stream": True}, {"messages": HI, "max_tokens": 9}
    async with aiohttp.ClientSession(headers={"X-Api-Key": mesh.held.api_key}) as http:
        for path, body, status, words in [
            ("chat/completions", chat | {"response_format": unique}, 400, "response_format: Unim"),
            ("chat/completions", chat | {"top_logprobs": 20}, 400, "top_logprobs: .* 19"),
            ("responses", {"input": "hi", "text": {"format": unique}}, 400, "text.format: Unim"),
            ("responses", {"previous_response_id": "resp_1"}, 400, "previous_response_id: "),
            ("responses", {"input": HI, "tools": [{"type": "web_search"}]}, 400, "tools.0.type"),
            ("responses", {"input": [{"id": "msg_1"}]}, 400, "input.0.id: "),
            ("responses", {"input": "hi", "conversation": "c"}, 400, "conversation: "),
            ("responses", {"input": "x" * 6000}, 400, "input: the prompt has"),
            ("embeddings", {}, 404, "there is no POST /v1/embeddings"),
            ("v1/messages", claude, 404, "Anthropic's does not"),
            ("messages", claude | {"output_format": unique}, 400, "output_config.format: Unim"),
            ("messages", claude | {"tool_choice": {"type": "any"}}, 400, "no tool is offered"),
            ("messages", claude | {"system": "x" * 6000}, 400, "prompt is too long"),
            ("messages", {"messages": [{"role": "user"}]}, 400, "messages.0.content: "),
        ]:
            async with http.post(f"{mesh.base_url}/{path}", data=json.dumps(body)) as reply:
                given = await reply.json()
            assert reply.status == status and re.search(words, given["error"]["message"]), given
            assert ("type" in given, "param" not in given["error"]) == ("messages" in path,) * 2
    assert [model.id async for model in mesh.anthropic.models.list()] and not mesh.model.requests


@pytest.mark.parametrize("speak", [with_chat, with_responses, with_messages])
async def test_a_stream_that_fails_halfway_raises_in_the_client(start, speak, monkeypatch):
    mesh = await start(list(SCRIPT))

    def fail(*_):
        raise UserError("it broke")

    monkeypatch.setattr(conversations, "read_reply", fail)
    with pytest.raises((openai.APIError, anthropic.APIError), match="it broke"):
        await speak(mesh, streams=True)

"""Tools and reasoning under today's chat templates."""

import json
import shutil
from pathlib import Path

import pytest

from groupmesh.agents import outputs
from groupmesh.agents.demonstrations import Demonstrations
from groupmesh.config.tools import ToolCalls
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.types_pb2 import FINISH_REASON_LENGTH, Prompt
from groupmesh_services.reward.scorers.maths import score_math
from tests.support.agents import ScriptedModel, Worker
from tests.support.templates import TOKENS, tokenizer_for

AGENTS = """
from groupmesh.agents import AgentLoop, register

@register("strict")
class Strict(AgentLoop):
    async def run(self, episode):
        async with episode.tools() as tools:
            offered = [t | {"function": t["function"] | {"strict": True}} for t in tools.schemas]
            reply = await episode.chat(tools=offered)
            episode.messages += [reply.message, *await tools.answer(reply)]
            episode.messages.append({"role": "user", "content": "So?"})
            await episode.chat(tools=offered, schema={"type": "integer"})

@register("streams")
class Streams(AgentLoop):
    async def run(self, episode):
        deltas = []
        reply = await episode.chat(on_delta=deltas.append, schema=episode.row.get("schema"))
        streamed = ["".join(getattr(d, key) for d in deltas) for key in ("reasoning", "content")]
        episode.info = {"streamed": streamed, "whole": [reply.reasoning, reply.content]}
"""
CALL = '{"name": "calculator", "arguments": {"expression": "6*7"}}'
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.fixture
async def start(serve, tmp_path, roomy):
    workers = []

    async def start(name, script, **dotted):
        folder = shutil.copytree(roomy, tmp_path / f"model{len(workers)}")
        (tokenizer := tokenizer_for(name)).save_pretrained(folder)
        ended = (text + TOKENS[name][0][-1] * (not text.endswith("<|call|>")) for text in script)
        replies = [tokenizer.encode(text, add_special_tokens=False) for text in ended]
        (tmp_path / "agents.py").write_text(AGENTS)
        workers.append(Worker(serve, tmp_path, folder))
        model = ScriptedModel(folder, replies, constrained=True)
        return await workers[-1].start(None, model, rollout__agents="agents.py", **dotted)

    yield start
    for worker in workers:
        await worker.close()


@pytest.mark.parametrize(
    ("name", "call", "thought"),
    [
        ("qwen3", f"<tool_call>\n{CALL}\n</tool_call>", "<think>\nHm\n</think>\n\n"),
        (
            "qwen3_5_think",
            "<tool_call>\n<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n"
            "</function>\n</tool_call>",
            "Hm\n</think>\n\n",
        ),
        ("llama3_1", CALL.replace("arguments", "parameters"), ""),
        ("gemma3", f"<tool_call>{CALL}</tool_call>", ""),
    ],
)
async def test_a_call_as_the_template_writes_it_fits_the_grammar_and_is_run(
    start, name, call, thought
):
    worker = await start(name, [thought + call, thought + "42"], tools="calculator")
    episode = await worker.episode(agent="strict")
    assert (episode.reward.error, len(episode.sequences), len(episode.grammars)) == ("", 1, 2)
    assert episode.events[0].tool_use.output == "42" and "42" in worker.model.prompts[1]


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>"),
        ("qwen3_5_think", "", "</think>"),
        ("deepseek_r1_distill", "", "</think>"),
        ("gptoss", ANALYSIS, FINAL),
    ],
)
class TestReasoning:
    async def test_it_is_not_the_answer_even_if_it_is_cut_off(self, start, name, opening, closing):
        script = [f"{opening}It is 7.{closing}8", f"{opening}It is 7.{' ' * 200}"]
        worker = await start(name, script, rollout__response_length=100)
        whole, cut = [await worker.episode(agent="streams") for _ in script]
        assert json.loads(whole.info_json) == {
            key: ["It is 7.", "8"] for key in ("streamed", "whole")
        }
        assert json.loads(cut.info_json)["whole"] == ["It is 7.", ""]
        assert [score_math(whole.response, truth) for truth in "78"] == [0, 1]
        assert cut.stop_reason == FINISH_REASON_LENGTH and score_math(cut.response, "7") == 0

    async def test_at_its_budget_it_is_closed_by_tokens_without_a_loss(
        self, start, name, opening, closing
    ):
        script = [f"{opening}{'7' * 99}", "8", f"{opening}Hm{closing}{'8' * 99}"]
        worker = await start(name, script, rollout__reasoning_length=40)
        episode, chat = await worker.episode(agent="streams"), worker.model.chat
        (output,), info = outputs(episode), json.loads(episode.info_json)
        forced = [
            t for t, on in zip(output.response_ids, output.response_mask, strict=True) if not on
        ]
        assert (
            chat.decode(forced, special=True).strip() == closing
            and output.response_mask.index(0) == 40
        )
        assert info["streamed"] == info["whole"] and info["whole"][1] == "8"
        assert (score_math(episode.response, "8"), episode.turns) == (1, 1)
        assert all(outputs(await worker.episode())[0].response_mask)


async def test_an_answer_that_is_forced_still_fits_its_schema(start):
    worker = await start("qwen3_5_think", ["7" * 99, "8"], rollout__reasoning_length=40)
    episode = await worker.episode(agent="streams", columns_json='{"schema": {"type": "integer"}}')
    assert [s.sampled.grammar for s in episode.sequences[0].segments] == [0, 1, 0, 2]


async def test_a_call_in_reasoning_that_was_cut_off_is_not_run(start):
    call = "<tool_call><function=calculator></function></tool_call>"
    worker = await start(
        "qwen3_5_think", [call + " " * 200], tools="calculator", rollout__turn_length=99
    )
    episode = await worker.episode()
    assert (len(episode.events), episode.turns) == (0, 1)


async def test_a_templates_variables_are_applied_and_go_with_an_export(start, tmp_path):
    worker = await start("qwen3", ["ok"], chat_template_kwargs={"enable_thinking": False})
    await worker.episode()
    assert worker.model.prompts[0].endswith("assistant\n<think>\n\n</think>\n\n")
    ChatFormat.of(Path(worker.config.model), worker.config).tokenizer.save_pretrained(
        tmp_path / "out"
    )
    exported = ChatFormat(tmp_path / "out")
    assert exported.render([{"role": "user", "content": "hi"}]) == worker.model.prompts[0]
    effort = "high' %}{{ 1 }}\n"
    worker = await start("gptoss", ["ok"], chat_template_kwargs={"reasoning_effort": effort})
    await worker.episode()
    assert f"Reasoning: {effort}" in worker.model.prompts[0]
    with pytest.raises(UserError, match=r"chat_template_kwargs\.enable_thinking: .* does not use"):
        await start("gemma3", [], chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.calculator<|channel|>commentary json",
        "<|channel|>commentary to=functions.calculator <|constrain|>json",
    ],
)
@pytest.mark.parametrize("agent", ["tool", "strict"])
async def test_a_call_in_gpt_osss_channels_is_run_and_answered_by_name(start, header, agent):
    call = f'{ANALYSIS}Hm<|end|><|start|>assistant{header}<|message|>{{"expression": "6*7"}}'
    script = [f"{call}<|call|>", f"{ANALYSIS}So 7{FINAL}42"]
    worker = await start("gptoss", script, tools="calculator", rollout__prompt_length=2000)
    episode = await worker.episode(agent=agent)
    assert (episode.reward.error, len(episode.sequences)) == ("", 1)
    assert [score_math(episode.response, truth) for truth in ("42", "7")] == [1, 0]
    result = 'functions.calculator to=assistant<|channel|>commentary<|message|>"42"<|end|>'
    assert f"{call}<|call|><|start|>{result}<|start|>" in worker.model.prompts[1]


def test_gpt_oss_is_taught_its_reasoning_in_its_own_channel(tmp_path):
    tokenizer_for("gptoss").save_pretrained(tmp_path)
    chat, prompt = ChatFormat(tmp_path), Prompt(messages=[{"role": "user", "content": "?"}])
    prompt.target.add(role="assistant", content="<think>Hm</think>8")
    (sequence,) = Demonstrations(chat, ToolCalls()).of(prompt).sequences
    taught = chat.decode(sequence.segments[1].token_ids, special=True)
    assert taught == f"{ANALYSIS}Hm{FINAL}8<|return|>"

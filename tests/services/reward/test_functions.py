"""A user's reward function gets the right value for each parameter, or is refused at the start."""

import itertools
import json
import textwrap

import pytest

from groupmesh.config.loading import validate
from groupmesh.config.rewards import RewardSettings
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh_services.reward.functions.arguments import verl_arguments
from groupmesh_services.reward.functions.binding import bind
from groupmesh_services.reward.functions.calling import load_function
from groupmesh_services.reward.scorers.scorer import RunFacts

SHORT = {"data_source": "D", "solution_str": "R", "ground_truth": "T", "extra_info": "X"}


def bound(parameters):
    """A letter for the value of each parameter, with - for one that keeps its default."""
    binding = bind(eval(f"lambda {parameters}: 0"), {}, "f")
    keys = [binding.keys.get(name, "-").removesuffix("s") for name in binding.parameters]
    return "".join(SHORT.get(key, key[0].upper()) for key in keys)


@pytest.mark.parametrize(
    ("parameters", "values"),
    [
        ("reply, ground_truth, bonus=0.0", "RT-"),
        ("response, answer, extra_info=None", "RTX"),
        ("predict_str, ground_truth, use_boxed=True, format_score=0.1", "RT--"),
        ("prompt, completion, answer, **kwargs", "PRT"),
        ("question, answer, gold", "PRT"),
        ("expected_output, model_output", "TR"),
        ("solution, ground_truth, method='strict'", "RT-"),
        ("attempt, ground_truth, tolerance=1e-6", "RT-"),
        ("solution_str, answer=None", "RT"),
        ("solution_str, target=20, prompt=None", "R--"),
        ("response, gold, /", "RT"),
        ("task, completion, reference, task_extra_info", "DRTX"),
        ("a, b, c, d=None", "DRTX"),
        ("ds, sol, gt, bonus=0.5", "DRT-"),
        ("data_source, outputs, ground_truth", "DRT"),
        ("predictions, references", "RT"),
        ("prompts, responses, answers", "PRT"),
        ("extra_info", "X"),
    ],
)
def test_parameters_are_bound_by_what_their_names_mean(parameters, values):
    assert bound(parameters) == values


@pytest.mark.parametrize(
    "parameters",
    [
        "a, b",
        "a, b, c",
        "a, b, tolerance=0.1",
        "a, b, extra_info=None",
        "a=None, b=None",
        "solution, answer",
        "prediction, output",
        "response, answers",
        "response, ground_truth, target_length",
        "ground_truth, threshold",
        "*values",
    ],
)
def test_a_signature_that_would_need_a_guess_is_refused(parameters):
    with pytest.raises(UserError, match="Use verl's parameters"):
        bound(parameters)


def test_a_name_gets_the_same_value_in_any_place():
    choices = [("source", "data_source"), ("reply", "solution_str"), ("gold", "ground_truth")]
    for names in itertools.product(*choices, ("info", "extra_info")):
        for size in (2, 3, 4):
            for order in itertools.permutations(range(4), size):
                parameters = ", ".join(names[n] for n in order)
                assert bound(parameters) == "".join("DRTX"[n] for n in order), parameters


@pytest.fixture
def score(tmp_path):
    """Scores a right and a wrong response, which are only text, in one call."""
    files = itertools.count()

    def score(source="", name="f", *, plain=True, columns=None, model=None, **term):
        if source:
            (file := tmp_path / f"r{next(files)}.py").write_text(textwrap.dedent(source))
            name = f"{file}:{name}"
        (term,) = validate(RewardSettings, {"reward": {"name": name, **term}}, "", tmp_path).reward
        prompt = {
            "messages": [{"role": "user", "content": "Q"}],
            "ground_truth_json": '"19"',
            "columns_json": json.dumps(columns or {}),
            "plain": plain,
        }
        items = [
            ScoreRequest(prompt=prompt, trajectory={"response": f"It is \\boxed{{{n}}}"})
            for n in (19, 200)
        ]
        scorer = load_function(term, 30, RunFacts(model=model))
        return [r.error or r.value for r in scorer.rewards(items, 2 if scorer.grouped else 1)]

    return score


HIDING = """
def hide(inner):
    def outer(*args, **kwargs):
        return inner(*args, **kwargs)
    return outer
class Counted:
    def __init__(self, inner): self.inner = inner
    def __call__(self, **kwargs): return self.inner(**kwargs)
def each(completions, ground_truth, **kwargs):
    return [t in c for c, t in zip(completions, ground_truth)]
"""


@pytest.mark.parametrize(
    "source",
    [
        "f = hide(hide(each))",
        "f = Counted(each)",
        "f = hide(lambda reply, gold, bonus=0: gold in reply)",
        "@hide\nasync def f(solution_str, ground_truth): return ground_truth in solution_str",
        "def f(**given): return [given['ground_truth'][0] in c for c in given['completions']]",
        "def f(**given): return given['ground_truth'] in given['solution_str']",
        "def f(*args, **kwargs): return each(*args, **kwargs)",
        "f = (lambda has: lambda **k: has(k['solution_str']))(lambda text: '19' in text)",
        "def f(completions, answer, question, /, **_): return each(completions, answer)",
        "def f(responses, references): return each(responses, references)",
        "class f:\n async def __call__(self, response, label): return label in response",
    ],
)
def test_wrapped_and_renamed_functions_get_their_values(score, source):
    assert score(HIDING + source) == [1, 0]


def test_a_reward_function_may_be_named_like_a_factory(score):
    assert score("def get_score(reply=None, gold=None): return gold in reply", "get_score") == [
        1,
        0,
    ]
    assert score("def get_score(**row): return '19' in row['solution_str']", "get_score") == [1, 0]


def test_a_column_comes_before_a_guess_and_a_missing_one_is_named(score):
    source = "def f(completions, target, **_): return [t in c for c, t in zip(completions, target)]"
    assert score(source, columns={"target": "200"}) == [0, 1]
    (error, _) = score("def f(completions, levle): ...", columns={"level": 1})
    assert "needs 'levle'" in error and "Did you mean 'level'" in error


def test_completions_take_the_form_that_the_function_asks_for(score):
    chatty = "def f(completions{}, **_): return ['19' in c[-1]['content'] for c in completions]"
    assert "set `completions: messages`" in score(chatty.format(""))[0]
    assert score(chatty.format(""), completions="messages") == [1, 0]
    assert score(chatty.format(": 'list[list[dict[str, str]]]'")) == [1, 0]
    texts = "def f(completions, **_): return [c.endswith('19}') for c in completions]"
    assert "set `completions: text`" in score(texts, plain=False)[0]
    assert score(texts, plain=False, completions="text") == [1, 0]
    with pytest.raises(UserError, match="`completions` would be ignored"):
        score("def f(solution_str): ...", completions="text")


@pytest.mark.parametrize("parameters", ["completion_ids", "completions, **given"])
def test_text_gets_the_models_token_ids_and_never_empty_ones(score, tiny, parameters):
    source = f"""
    def f({parameters}):
        ids = locals().get("given", locals())["completion_ids"]
        try:
            return [sum(each + []) if len(each) else 0 for each in ids]
        except Exception:
            return [0, 0]
    """
    encode = ChatFormat(tiny()).encode_text
    expected = [sum(encode(f"It is \\boxed{{{n}}}")) for n in (19, 200)]
    assert score(source, model=str(tiny())) == expected
    assert all("`completion_ids`" in error for error in score(source))
    assert score("def f(completions, completion_ids): return [1, 0]") == [1, 0]


def test_trls_own_rewards_are_named_by_their_module(score, tiny):
    pytest.importorskip("trl", reason="TRL is not installed")
    assert score(name="trl.rewards:accuracy_reward") == [1, 0]
    assert score(name="trl.rewards:think_format_reward", plain=False) == [0, 0]
    longest = len(ChatFormat(tiny()).encode_text("It is \\boxed{200}"))
    options = {"max_completion_len": longest + 1, "soft_punish_cache": 2}
    name = "trl.rewards:get_soft_overlong_punishment"
    assert score(name=name, options=options, model=str(tiny())) == [0, -0.5]
    name = "trl.rewards:get_repetition_penalty_reward"
    assert score(name=name, model=str(tiny())) == [0, 0]
    with pytest.raises(UserError, match="needs 'max_len'"):
        score(name="trl.rewards:get_cosine_scaled_reward")
    with pytest.raises(UserError, match="Did you mean 'accuracy_reward'"):
        score(name="trl.rewards:acuracy_reward")
    with pytest.raises(UserError, match="No module named 'absent'"):
        score(name="absent.rewards:f")


@pytest.mark.parametrize(
    ("response", "reasoning", "answer"),
    [
        (" 8", "", " 8"),
        ("<think>7</think>\n8", "7", "8"),
        ("7</think>8", "7", "8"),
        ("<think>7", "7", ""),
    ],
)
def test_a_function_is_given_the_reasoning_and_the_answer_apart(response, reasoning, answer):
    given = verl_arguments(ScoreRequest(trajectory={"response": response}))
    parts = given["extra_info"]["model_reasoning"], given["extra_info"]["final_answer"]
    assert (given["solution_str"], *parts) == (response, reasoning, answer)

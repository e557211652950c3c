"""Faults that other systems shipped, planted in real runs by engines and scorers of the test's."""

import pytest

from groupmesh.doctor.checks import signal
from tests.support.builders import make_config
from tests.support.commands import Project, groupmesh

ENGINES = """
from groupmesh.config import Config
from groupmesh.engines import Engine
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.generation_pb2 import GenerateResponse
from groupmesh_services.engine.builtin.engine import BuiltInEngine

class Real(BuiltInEngine):
    def __init__(self, model):
        given = {"model": "m", "output_dir": "o", "data": {"train": "t"}, "dtype": "float32"}
        super().__init__(model, Config(**given))

class Untempered(Real):
    def generate(self, request):
        request.sampling.temperature = 1
        return super().generate(request)

class Forgetful(Real):
    def generate(self, request):
        request.ClearField("policy")
        return super().generate(request)

class Saying(Engine):
    def __init__(self, model, text):
        super().__init__(model)
        self.ids = ChatFormat(model).encode_text(text)
    async def load(self, policy, folder):
        pass
    async def generate(self, request):
        ids = self.ids[: request.sampling.max_tokens]
        reason = 1 if ids == self.ids else 2
        yield GenerateResponse(token_ids=ids, logprobs=[-5] * len(ids), finish_reason=reason)
"""
SWALLOWING = """
import signal, threading
def compute_score(solution_str, ground_truth, **unused):
    score = [0]
    def with_a_timer():
        try:
            signal.signal(signal.SIGALRM, print)
            score[0] = ground_truth in solution_str
        except ValueError:
            pass
    (thread := threading.Thread(target=with_a_timer)).start()
    thread.join()
    return score[0]
"""


def engine(name, **options):
    return {"engine": {"kind": f"engines.py:{name}", "probe": False, "options": options}}


def test_a_healthy_run_has_nothing_wrong(healthy):
    report = groupmesh("doctor", healthy.run).stdout
    assert report.count("Fine.") == 6 and "192 calls were written, 192 parsed" in report
    assert "warning" not in healthy.warnings


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "cause", "setting"),
    [
        pytest.param(
            engine("Forgetful"),
            "not using the new weights",
            "engine.probe",
            id="weights never sent",
        ),
        pytest.param(
            engine("Untempered") | {"rollout__temperature": 0.5},
            "differ even before any training",
            "rollout.temperature",
            id="logprobs without temperature",
        ),
        pytest.param(
            {"reward": "swallowing.py"},
            "Even the reference answers",
            "`reward`",
            id="swallowed error",
        ),
        pytest.param(
            engine("Saying", text='{"name": "calculator", "parameters": {}}')
            | {"tools": "calculator", "rollout__response_length": 50},
            "calls that are never read",
            "tool_calls.format",
            id="wrong parser",
        ),
        pytest.param(
            engine("Saying", text="Let me think. It is 3") | {"reward": "math"},
            "run out of tokens",
            "response_length from 12",
            id="too short",
        ),
    ],
)
def test_the_cause_is_named(roomy, tmp_path, settings, cause, setting, record_property):
    project = Project(tmp_path, roomy, trainer__steps=8, **settings)
    (tmp_path / "engines.py").write_text(ENGINES)
    (tmp_path / "swallowing.py").write_text(SWALLOWING)
    warnings, report = project.train().stderr, groupmesh("doctor", project.run, code=1).stdout
    lines = report.splitlines()
    line, _figures, example, advice = next(
        lines[n : n + 4] for n, text in enumerate(lines) if cause in text
    )
    assert example.startswith("   Step 8") and setting in advice
    assert cause in warnings or "reference" in cause
    record_property("figures", line)


@pytest.mark.parametrize("curriculum", [False, True])
def test_sources_that_never_have_signal_are_named(curriculum):
    groups = {"hard/groups": 2, "hard/groups_without_signal": 2, "fair/groups": 2}
    steps = [{"groups_without_signal": 2} | {f"source/{k}": n for k, n in groups.items()}] * 4
    finding = signal(steps, make_config(data__curriculum=curriculum))
    assert finding.figures.endswith("50% went to sources with no signal: hard")
    assert ("data.curriculum" in finding.advice) != curriculum

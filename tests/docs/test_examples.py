"""The docs' figures and examples are true."""

import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch
from pydantic._internal._docs_extraction import extract_docstrings_from_cls

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm
from groupmesh.config.section import Section
from groupmesh.config.yaml_text import parse_yaml
from groupmesh_trainer.algorithms import advantages, policy_loss
from groupmesh_trainer.plugins import load_plugins
from tests.support.builders import ROOT, make_config, read_lines
from tests.support.docs import blocks


def test_the_worked_batch():
    page = (ROOT / "docs/algorithms.md").read_text()
    rows = [line.split("|")[2:-1] for line in re.findall(r"^\| \d[ab] .*", page, re.MULTILINE)]
    reward, advantage, log_ratio, losses, gradient = (
        torch.tensor([[float(number) for number in cell.split(",")] for cell in column])
        for column in zip(*rows, strict=True)
    )
    mask = torch.ones(4, 3)
    computed = advantages("grpo", reward * torch.tensor([0, 0, 1]), mask, [1, 1, 2, 2])
    log_probs = log_ratio.requires_grad_()
    inputs = {"old_log_probs": 0 * mask, "log_probs": log_probs, "advantages": computed}
    loss, _ = policy_loss("vanilla", mask=mask, **inputs)
    loss.backward()
    each = [policy_loss("vanilla", mask=one.view(4, 3), **inputs)[0] for one in torch.eye(12)]
    for actual, shown in [
        (computed, advantage * mask),
        (torch.stack(each).view(4, 3), losses),
        (log_probs.grad, gradient),
    ]:
        torch.testing.assert_close(actual, shown, atol=5e-5, rtol=0)
    assert f"**{loss:.4f}**" in page


def test_the_plug_in_example(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("algorithms.md", "python")[0])
    given = parse_yaml(blocks("algorithms.md", "yaml")[-1], "docs")["algorithm"]
    load_plugins(algorithm := Algorithm.model_validate(given, context={"folder": tmp_path}))
    ones = torch.ones(2, 1)
    signs = advantages("sign", torch.tensor([[5.0], [1.0]]), ones, [0, 0])
    inputs = {"old_log_probs": 0 * ones, "log_probs": 0.5 * ones, "advantages": signs, "mask": ones}
    loss, _ = policy_loss("squared", **inputs, **algorithm.options_for("loss"))
    assert signs.tolist() == [[1], [-1]] and loss == pytest.approx(0.25)


@pytest.mark.parametrize(("page", "key"), [("data.md", "data"), ("rewards.md", "reward")])
def test_config_fragments_are_valid(page, key):
    config = make_config(**parse_yaml(blocks(page, "yaml")[0], page))
    assert len(config.data.train if key == "data" else config.reward) == 3


@pytest.mark.parametrize("page", ["algorithms.md", "distillation.md", "supervised.md"])
def test_a_methods_config_is_valid(page):
    assert make_config(**parse_yaml(blocks(page, "yaml")[0], page)).algorithm.preset


def test_the_config_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"])
    assert written.decode() == (ROOT / "docs/config.md").read_text(), "run `make docs`"


def test_the_config_reference_has_every_key():
    def keys(kind):
        if isinstance(kind, type) and issubclass(kind, Section):
            written = {}  # As pydantic reads them, and not the script that is under test.
            for base in reversed(kind.__mro__[: kind.__mro__.index(Section)]):
                written |= extract_docstrings_from_cls(base, use_inspect=True)
            for key, field in kind.model_fields.items():
                if key in written:
                    yield f"| `{key}` |", " ".join(written[key].split())
                yield from keys(field.annotation)
        for inner in typing.get_args(kind):
            yield from keys(inner)

    rows = (ROOT / "docs/config.md").read_text().splitlines()
    described = list(keys(Config))
    assert described
    for start, meaning in described:
        assert any(row.startswith(start) and meaning in row for row in rows), start


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)


@pytest.mark.long
def test_training_from_python_and_a_sweep(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "".join(blocks("python.md", "python")[:2]).replace('"steps": 20', '"steps": 1')
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())), {"__name__": "cell"})
    rates = [read_lines(p)[0]["learning_rate"] for p in Path("runs").glob("rate-*/metrics.jsonl")]
    assert sorted(rates) == [1e-4, 1e-3] and "0.001 " in capsys.readouterr().out


@pytest.mark.parametrize("page", ["environments.md", "curriculum.md"])
def test_each_config_of_sources_and_environments_is_valid(page):
    for block in blocks(page, "yaml"):
        given = {"model": "m", "output_dir": "o"} | parse_yaml(block, page)
        assert all(source.name for source in Config.model_validate(given).data.train)

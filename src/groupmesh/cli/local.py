"""The commands that work on this machine alone."""

import logging
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from groupmesh.cli.options import ConfigFile, Overrides, Reference, print_json, reward_settings
from groupmesh.config import load_config
from groupmesh.config.data import Columns
from groupmesh.config.loading import apply_override, validate
from groupmesh.config.vision import Vision
from groupmesh.formats.terminal import printable
from groupmesh.runs.records import OF_SOURCE, read_record

log = logging.getLogger(__name__)
app = typer.Typer()
data_app = typer.Typer(help="Look at datasets.", no_args_is_help=True)
app.add_typer(data_app, name="data")


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Teach a small model to reverse lists of words, and show it before and after."""
    from groupmesh.demo import demo_config
    from groupmesh.local.mesh import scratch_folder
    from groupmesh.local.train import train

    with scratch_folder() as folder:
        directory = train(demo_config(folder, overrides or ()))
    results = list(read_record(directory.evaluations))
    for title, result in zip(("Before", "After"), results[:1] + results[-1:], strict=False):
        print(f"{title} (step {result['step']}): held-out accuracy {result['accuracy']:.1%}")
        print(f"  {result['example']['prompt']} -> {result['example']['response']!r}")


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the services, train, and stop them. Run it again to resume."""
    from groupmesh.local.train import train

    directory = train(load_config(config, overrides or ()))
    *_, last = {}, *read_record(directory.metrics)
    last = {key: value for key, value in last.items() if not key.startswith(OF_SOURCE)}
    print_json({"output_dir": directory.root, **last})


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, max=4096, help="Ask about a machine with so many GPUs.")
    ] = None,
    gpu_gb: Annotated[
        float | None, typer.Option(min=0.001, max=1e6, help="The memory of each of them.")
    ] = None,
) -> None:
    """Say what a run would use and whether it fits in memory, without loading any weights."""
    from groupmesh.local.check import check

    print_json(check(load_config(config, overrides or ()), gpus, gpu_gb))


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    step: Annotated[
        str | None, typer.Option(help="A kept step, or `best`. 0 is what the run began with.")
    ] = None,
) -> None:
    """Score the latest checkpoint on data.eval, or the base model if there is none."""
    from groupmesh.local.evaluate import evaluate
    from groupmesh.runs.references import parse_step

    wanted = None if step is None else parse_step(step)
    print_json(evaluate(load_config(config, overrides or ()), wanted))


@app.command()
def chat(
    run: Reference,
    temperature: Annotated[float, typer.Option(min=0, max=100, help="0 is greedy.")] = 0.0,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="For each reply. Default: the run's response_length.")
    ] = None,
) -> None:
    """Talk with one of a run's steps: a turn for each line of standard input."""
    from groupmesh.local.chat import chat

    with closing(chat(run, temperature, max_tokens)) as replies:
        for reply in replies:
            print(printable(reply), flush=True)


@app.command()
def solve(
    config: ConfigFile,
    task: Annotated[str, typer.Argument(help="What to do, in words.")],
    overrides: Overrides = None,
) -> None:
    """Run the plan_execute agent on one task, and show each step as it happens."""
    from groupmesh.local.solve import solve, solving_config

    print(printable(solve(solving_config(config, overrides or ()), task)))


@app.command()
def export(
    run_dir: Reference,
    out_dir: Path,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the adapter, for PEFT or vLLM.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The merged model's precision. Unset: the run's."),
    ] = None,
) -> None:
    """Write one of a run's steps as a merged Hugging Face model, with its tokenizer."""
    from groupmesh.runs.export import export

    log.info("Exported step %d", export(run_dir, out_dir, adapter=adapter, dtype=dtype))
    print(out_dir)


@app.command()
def score(
    file: Annotated[str, typer.Argument(help="Rows with `response` and `ground_truth`.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as scoring.timeout=5 or model=NAME."),
    ] = None,
    reward: Annotated[str, typer.Option(help="As in a config: a name, a file or terms.")] = "math",
) -> None:
    """Score a file's responses through the reward service, a line for each, in order."""
    from groupmesh.local.score import score_file

    score_file(
        reward_settings(reward, overrides or ()),
        file,
        lambda result: print_json(
            {"reward": None, "error": result.error} if result.error else {"reward": result.value}
        ),
    )


@data_app.command()
def show(
    file: Annotated[str, typer.Argument(help="A file, a folder of shards or a glob.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.prefill=true."),
    ] = None,
    prompt_key: Annotated[str | None, typer.Option(help="As data.prompt_key.")] = None,
    answer_key: Annotated[str | None, typer.Option(help="As data.answer_key.")] = None,
    sft: Annotated[bool, typer.Option("--sft", help="With each row's supervised target.")] = False,
) -> None:
    """Print each row as training would read it, and then what is doubtful or unused."""
    from groupmesh.data.findings import Findings
    from groupmesh.data.media import storing
    from groupmesh.data.rows import read_rows
    from groupmesh.data.snapshot import encode_row

    keys = {"prompt_key": prompt_key, "answer_key": answer_key}
    for override in overrides or ():
        apply_override(keys, override.removeprefix("data."))
    columns, findings = validate(Columns, keys, "data show", Path.cwd()), Findings()
    with tempfile.TemporaryDirectory() as scratch:
        media = storing(Path(scratch), Vision())
        for where, row in read_rows(
            [file], columns, media, findings, "targets" if sft else "prompts"
        ):
            encode_row(where, row)  # Refuses what training would.
            print_json({k: value for k, value in row.items() if k not in ("columns", "plain")})
    findings.report("Columns that give neither the prompt nor the answer")

"""Makes a run's own copy of its rows, and refuses those that its reward could not score."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from groupmesh.config import Config
from groupmesh.config.sources import REASONING_GYM, AnySource, Generated
from groupmesh.data.findings import Findings
from groupmesh.data.held_out import HeldOutRows
from groupmesh.data.layouts import Purpose
from groupmesh.data.media import storing
from groupmesh.data.rows import Row, read_rows
from groupmesh.data.snapshot import Spend, unlimited, write_snapshot
from groupmesh.errors import UserError
from groupmesh.media.sources import Folder
from groupmesh.runs.directory import RunDirectory

Sources = Sequence[AnySource]
# Any other scorer is handed the whole row, and may read what it likes.
_READ_NO_COLUMNS = ("math", "exact_match", "regex", "format", "model", "judge")


def split_of(sources: Sources, config: Config) -> str:
    """Goes by identity, since both splits may name the same files."""
    return "train" if sources is config.data.train else "eval"


def purpose_of(config: Config, split: str) -> Purpose:
    if not config.algorithm.is_supervised:
        return "prompts"
    return "targets" if split == "train" else "completions"


def held_out_from(sources: Sources, config: Config) -> HeldOutRows:
    """Returns the rows that these sources' generators must not repeat."""
    is_generated = any(isinstance(source, Generated) for source in sources)
    if not (is_generated and split_of(sources, config) == "train" and config.data.eval):
        return HeldOutRows(())
    rows = read_rows(config.data.eval, config.data, purpose=purpose_of(config, "eval"))
    return HeldOutRows(row for _, row in rows)


def copy_rows(
    sources: Sources,
    config: Config,
    destination: Path,
    media: Path | None = None,
    files: type[Folder] = Folder,
    spend: Spend = unlimited,
    quiet: bool = False,
) -> str:
    """Returns their digest, and unless it is `quiet`, logs what was found in reading them.

    Images and video go into `media`, or else where the run keeps them.
    """
    media = media or RunDirectory(Path(config.output_dir)).media
    stored, findings = storing(media, config.vision, files, spend), Findings()
    split = split_of(sources, config)
    purpose, held_out = purpose_of(config, split), held_out_from(sources, config)
    rows = read_rows(sources, config.data, stored, findings, purpose, held_out)

    def scorable() -> Iterator[tuple[str, Row]]:
        for where, row in rows:
            source = row.get("data_source", "")
            terms = [term for term in config.reward if term.applies_to(source)]
            if not terms:
                raise UserError(f"{where}: no term of `reward` covers the data_source {source!r}")
            if row["ground_truth"] is None and (
                needy := [t for t in terms if t.needs_ground_truth]
            ):
                raise UserError(
                    f"{where}: no answer, which the reward {needy[0].name!r} needs. "
                    "Put it in `answer`, or name its column in data.answer_key"
                )
            yield where, row

    is_scored = split == "eval" or config.uses_reward
    digest = write_snapshot(destination, scorable() if is_scored else rows, spend)
    if not quiet:
        report(findings, config, split)
    return digest


def report(findings: Findings, config: Config, split: str) -> None:
    """Logs what was found in reading `data.train` or `data.eval`, and its unused columns."""
    findings.column(REASONING_GYM, used=True)
    if config.environment:
        findings.column("seed", used=True)
    has_code = config.tools or config.rollout.agent != "single_turn"
    has_code = has_code or any(term.name not in _READ_NO_COLUMNS for term in config.reward)
    if has_code and purpose_of(config, split) != "targets":
        findings.report(f"Columns of data.{split} that only a reward, tool or agent could use")
    else:
        findings.report(f"Columns of data.{split} that nothing uses")

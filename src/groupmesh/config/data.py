"""The `data` section: a run's sources, and how each row becomes a prompt and an answer."""

import string
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    model_validator,
)

from groupmesh.config.section import KeyProblem, Positive, Section, Text, as_list
from groupmesh.config.sources import Sources, settled


def template_pieces(template: str) -> list[tuple[str, str]]:
    """Splits a prompt template into pairs of its own text and the field that follows, if any."""
    advice = "Write {column} for a column, and {{ and }} for braces that are text"
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"{error}. {advice}") from None
    pieces = []
    for text, field, form, conversion in parsed:
        if form or conversion:
            raise ValueError(f"a field takes no format, and {field!r:.40} has one. {advice}")
        dotted = (field or "").strip().replace("[", ".").replace("]", "")
        pieces.append((text + "{}" if field == "" else text, dotted))  # As in \boxed{}.
    if not any(field for _, field in pieces):
        raise ValueError(f"names no column. {advice}")
    return pieces


def _flag_or_text(given: Any) -> Any:
    if given == "" or isinstance(given, list | dict):
        raise ValueError(f"should be text, true or false, not {given!r:.80}")
    return given


def _switch(given: Any) -> Any:
    return ({} if given else None) if isinstance(given, bool) else given


def _names_columns(template: str) -> str:
    template_pieces(template)
    return template


class Columns(Section):
    """How a row becomes a prompt and an answer."""

    prompt_key: Text | None = None
    """The prompt's column. Unset: `prompt`, `messages`, `question`, `problem`, `conversations`,
    `conversation` or `instruction`."""
    prompt_template: Annotated[Text, AfterValidator(_names_columns)] | None = None
    """Builds the prompt from several columns, as in `Make {target} from {nums}`. Dots reach
    inside a column, and `{{` and `}}` are braces."""
    answer_key: Text | None = None
    """The answer's column; dots reach inside it. Unset: `reward_model.ground_truth`,
    `ground_truth`, `answer` or `solution`."""
    system_prompt: Text | None = None
    """A system message for the rows that have none."""
    prefill: Annotated[StrictBool | Text | None, BeforeValidator(_flag_or_text)] = None
    """Text with which every reply starts. Or `true`: the model continues a row's closing assistant
    message, or `false`: that is a solution. Unset: it continues only one that is left open."""
    choice_answers: Literal["auto", "from_0", "from_1", "text"] = "auto"
    """What a number means as the answer of a multiple-choice row: a position counted from 0 or
    from 1, or a choice's text. `auto` takes what fits all of a file's rows."""
    placeholders: Annotated[list[Text], BeforeValidator(as_list)] = Field(
        default_factory=lambda: ["proof", "notfound", "n/a"]
    )
    """Answers that only stand in for one. Their rows are left out, and reported."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompt_key and self.prompt_template:
            raise KeyProblem("prompt_key", "would be ignored, because there is a prompt_template")
        return self


class Curriculum(Section):
    floor: Annotated[Positive, Field(ge=0.01, le=1)] = 0.05
    """A row that shows no signal is still drawn this often, relative to one that always does."""


class Data(Columns):
    train: Sources
    """A file, a folder of shards, a glob, a Hugging Face dataset, a
    [generator](environments.md#generated-rows), or a list of these."""
    eval: Sources | None = None
    """Held-out rows, given in the same way. An entry such as `{path: a.csv, name: a}` is a
    [named set](evaluation.md#several-sets)."""
    overlong: Literal["error", "skip"] = "error"
    """What to do with prompts longer than `rollout.prompt_length`. Skipped rows are reported."""
    check_reward: bool = True
    """Before a new run's first step, `train` tries the reward on a few rows' own answers and on an
    empty reply, and warns of what it finds."""
    curriculum: Annotated[Curriculum | None, BeforeValidator(_switch)] = None
    """`true` spends slots on the rows and sources [whose groups have signal](curriculum.md)."""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        is_weighted = any(getattr(source, "weight", None) for source in self.train)
        self.train = settled("train", self.train, all_named=is_weighted or bool(self.curriculum))
        if is_weighted:
            for source in self.train:
                assert not isinstance(source, str)
                source.weight = source.weight or 1.0
        self.eval = self.eval and settled("eval", self.eval, all_named=False)
        return self

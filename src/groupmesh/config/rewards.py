"""The `reward` and `scoring` sections, and the options of each built-in scorer."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from groupmesh.config.section import (
    Count,
    CountOrZero,
    KeyProblem,
    ModelName,
    Positive,
    Section,
    Text,
    Url,
    absolute,
    as_entries,
    as_list,
    checked_options,
    folder_or_hub_name,
)
from groupmesh.errors import suggest
from groupmesh.plugins.packages import module_file


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[Text, AfterValidator(_compiles)]


class MathOptions(Section):
    pass


class ExactMatchOptions(Section):
    ignore_case: bool = False
    """Compare without regard to letter case."""


class RegexOptions(ExactMatchOptions):
    pattern: Pattern
    """The last match, or its first group, must equal the ground truth."""


class FormatOptions(Section):
    pattern: Pattern
    """The whole response must match, with or without its prefill. A dot matches newlines too."""


class CodeOptions(Section):
    seconds: Positive = 5.0
    """The time for all of a row's tests. It must be under `scoring.timeout`."""
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    """The address space of each process in the sandbox."""
    packages: Annotated[list[Text], BeforeValidator(as_list)] = Field(["numpy"])
    """What answers and tests may import besides pytest: installed packages, by pip's names."""


class ModelOptions(Section):
    model: ModelName
    """A sequence-classification model: a hub name or a folder."""
    label: Text | None = None
    """Score by this label's probability. Unset: the raw output of a one-label model."""
    input: Literal["response", "pair", "chat"] | None = None
    """What the model reads. Unset: `chat` if it has a chat template, else `response`."""
    truncate: bool = False
    """Cut an input that is too long for the model. Otherwise it is an error."""


class JudgeOptions(Section):
    prompt: Text
    """The question for the judge, with `{prompt}`, `{response}` and `{ground_truth}` filled in."""
    choices: dict[Text, float] = Field({"yes": 1.0, "no": 0.0}, min_length=2)
    """The verdicts to look for in the reply, and their scores. The last one named counts."""
    max_tokens: Count = 64
    """The longest reply."""
    address: Text | None = None
    """The gateway that serves the judge. Unset: the run's own, with its base model."""
    url: Url | None = None
    """Or an OpenAI-compatible chat server: its base URL, as a rule ending in /v1."""
    model: Text | None = None
    """The model behind `address`, for its tokenizer, or its name at `url`."""
    api_key: Text | None = None
    """For `url`. Write `$NAME` to read it from the environment."""

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if "{response}" not in self.prompt:
            raise KeyProblem("prompt", "must contain {response}")
        if self.address and self.url:
            raise KeyProblem("url", "cannot be set together with `address`")
        if bool(self.address or self.url) != bool(self.model):
            raise KeyProblem("url" if self.url else "address", "and `model` go together")
        if self.api_key and not self.url:
            raise KeyProblem("api_key", "would be ignored, because there is no `url`")
        if self.address and self.model:
            self.model = folder_or_hub_name(self.model, info)
        return self


class RemoteOptions(Section):
    address: Text
    """The host and port of a server that implements `RewardService.Score`."""


class ReasoningGymOptions(Section):
    seconds: Positive = 5.0
    """An answer that takes longer to score gets 0. It must be under `scoring.timeout`."""


class AgentOptions(Section):
    pass


BUILT_IN: dict[str, type[Section]] = {
    "math": MathOptions,
    "exact_match": ExactMatchOptions,
    "regex": RegexOptions,
    "format": FormatOptions,
    "code": CodeOptions,
    "model": ModelOptions,
    "judge": JudgeOptions,
    "remote": RemoteOptions,
    "reasoning_gym": ReasoningGymOptions,
    "agent": AgentOptions,
}
_NEED_GROUND_TRUTH = ("math", "exact_match", "regex", "code")
_FUNCTION = re.compile(r"(?P<file>.+\.py)(?::(?P<function>\w+))?")
_IN_MODULE = re.compile(r"(?P<module>(?!\d)\w+(?:\.\w+)*):(?P<function>(?!\d)\w+)")


class RewardTerm(Section):
    name: Text
    """A built-in scorer, `file.py:function` or `module:function`. A file's function defaults to
    `compute_score`."""
    weight: float = 1.0
    """What the score is multiplied by before the terms are added."""
    label: Text = ""
    """The term's name in the metrics. Unset: the scorer's or the function's name."""
    data_source: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    """Score only rows from these sources. Unset: every row."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A built-in's options, or further keyword arguments for a function."""
    completions: Literal["text", "messages"] | None = None
    """The form of a TRL function's `prompts` and `completions`. Unset: that of the row's prompt,
    or `messages` if the function's annotation asks for them."""

    @property
    def function(self) -> tuple[Path, str]:
        """Returns the file or module, and the function's name."""
        source, _, name = self.name.rpartition(":")
        return Path(source), name

    @property
    def needs_ground_truth(self) -> bool:
        return self.name in _NEED_GROUND_TRUTH

    def applies_to(self, data_source: str) -> bool:
        return not self.data_source or data_source in self.data_source

    @model_validator(mode="after")
    def _resolve(self, info: ValidationInfo) -> Self:
        if self.name in BUILT_IN:
            self.options = checked_options(BUILT_IN[self.name], self.options, info)
        elif match := _FUNCTION.fullmatch(self.name):
            self.name = f"{absolute(match['file'], info)}:{match['function'] or 'compute_score'}"
        elif match := _IN_MODULE.fullmatch(self.name):
            # A module beside the config is a file like any other, which a mesh has to be sent.
            if info.context and (file := module_file(match["module"], Path(absolute(".", info)))):
                self.name = f"{file}:{match['function']}"
        else:
            advice = f"{suggest(self.name, BUILT_IN)}, or file.py:function, or module:function"
            raise ValueError(f"unknown reward {self.name!r}. {advice}")
        if self.completions and self.name in BUILT_IN:
            raise KeyProblem("completions", "would be ignored, because it is for TRL's functions")
        self.label = self.label or self.name.rpartition(":")[2]
        return self


def _distinct_labels(terms: list[RewardTerm]) -> list[RewardTerm]:
    labels = [term.label for term in terms]
    for index, label in enumerate(labels):
        if label in labels[:index]:
            raise KeyProblem(f"{index}.label", f"two terms are called {label!r}. Label one")
    return terms


class Scoring(Section):
    workers: CountOrZero = 2
    """Processes for each term. 0 scores inside the service, where `breakpoint()` works."""
    timeout: Positive = 30.0
    """Seconds for one item, or for one call of a scorer that takes batches."""
    memory_mb: Count = 4096
    """A scoring process that grows past this is replaced."""
    batch_size: Count = 32
    """The most items in a micro-batch. A function of lists gets a larger group whole."""
    batch_wait: Annotated[float, Field(ge=0, le=10)] = 0.005
    """Seconds to wait for a micro-batch to fill."""


class RewardSettings(Section):
    """All that the reward service needs. A whole config is one of these too."""

    reward: Annotated[
        list[RewardTerm],
        Field(min_length=1, validate_default=True, default="math"),
        BeforeValidator(as_entries),
        AfterValidator(_distinct_labels),
    ]
    """A built-in such as `math`, a `file.py:function`, a `module:function`, or a list of terms.
    With an `environment` it defaults to `agent`, and with reasoning-gym's rows to their own."""
    scoring: Scoring = Scoring()

    @model_validator(mode="after")
    def _code_ends_before_its_worker(self) -> Self:
        for term in self.reward:
            is_timed = term.name in ("code", "reasoning_gym")
            if is_timed and term.options["seconds"] >= self.scoring.timeout:
                problem = f"must be above the `seconds` of reward {term.name!r}"
                raise KeyProblem("scoring.timeout", problem)
        return self


class ScoreSettings(RewardSettings):
    """The settings of `groupmesh score`."""

    model: ModelName | None = None
    """The model whose tokenizer gives a function the `completion_ids` of the responses."""

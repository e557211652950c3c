"""A measured figure and its target."""

from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Result:
    work: str
    figures: str
    value: float
    target: float
    unit: str = "x"
    #: The target is an upper limit.
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.at_most else self.value >= self.target

    def __str__(self) -> str:
        verdict = f"target {self.target:g}{self.unit}{'' if self.met else ', MISSED'}"
        return f"{self.work}: {self.value:.2f}{self.unit} ({verdict}). {self.figures}"


def mean(steps: list[dict], key: str) -> float:
    return fmean(step[key] for step in steps)

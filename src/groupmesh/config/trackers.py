"""The `trackers` key."""

from typing import Any, Literal

from pydantic import Field

from groupmesh.config.section import Section


class Tracker(Section):
    name: Literal["tensorboard", "wandb", "mlflow"]
    """It needs the package `tensorboardX`, `wandb` or `mlflow`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of `SummaryWriter` or `wandb.init`. For MLflow, `tracking_uri` and
    `experiment`."""

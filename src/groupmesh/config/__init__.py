"""The run config: its keys, its checks and how it is read. Imports no torch."""

from groupmesh.config.loading import load_config
from groupmesh.config.schema import Config

__all__ = ["Config", "load_config"]

"""Finds a model's files, downloading them once if it is on the Hugging Face hub."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from groupmesh.errors import UserError, describe
from groupmesh.formats.model_json import model_json

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


def locate_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Returns the model's folder, downloading it if needed. A cached model needs no network."""
    folder = Path(model) if os.path.isabs(model) else _download(model, revision, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"model: {model} is not a folder with a config.json")
    if weights and not (any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))):
        raise UserError(f"model: {model} has no .safetensors or .bin weights")
    return folder


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    #: None for a model that states no limit.
    context: int | None


def model_limits(folder: Path) -> ModelLimits:
    settings = model_json(folder)
    settings |= settings.get("text_config") or {}
    context = settings.get("max_position_embeddings") or settings.get("n_positions")
    return ModelLimits(settings.get("vocab_size") or 2**31, context)


def stored_quantization(folder: Path, *, nf4: bool = False) -> str | None:
    """Returns how the checkpoint is quantized, if it is. It refuses what cannot be unpacked, and
    one that is to be quantized again."""
    stored = model_json(folder).get("quantization_config")
    method: str | None = stored.get("quant_method") if stored else None
    if stored and method not in ("mxfp4", "fp8"):
        raise UserError(
            f"model: {folder} is quantized with {method!r:.40}. Name the model that it was made "
            "from. To save memory, set trainer.quantization to nf4"
        )
    if method and nf4:
        raise UserError(f"trainer.quantization: the checkpoint is already quantized, with {method}")
    return method


def pinned_revision(model: str, folder: Path) -> str | None:
    """Returns a hub model's commit, which names its cached folder, or None for a local model."""
    return None if os.path.isabs(model) else folder.name


def _download(model: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(*patterns: str, quiet: bool) -> Path:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(
                snapshot_download(
                    model, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
                )
            )

    try:
        folder = fetch(*_SMALL_FILES, quiet=True)
        for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
            fetch(pattern, quiet=any(folder.glob(pattern)))
            if any(folder.glob(pattern)):
                break
    except Exception as error:
        reason = describe(error).splitlines()[0]
        raise UserError(
            f"model: {model} is not a folder, and cannot be fetched from the hub ({reason})"
        ) from None
    return folder

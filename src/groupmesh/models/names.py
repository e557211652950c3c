"""The names of weights in files, where they differ from those in the model that is loaded.

Qwen3.5's checkpoints hold a vision encoder, so their text layers are under `model.language_model.`.
Loaded for text they are under `model.`, and vLLM would ignore an adapter with those names.
"""

import re
from functools import cache
from pathlib import Path

from groupmesh.formats.model_json import model_json

_LOADED_WITHOUT_VISION = ("qwen3_5", "qwen3_5_moe")
_TEXT_LAYER = re.compile(r"^(base_model\.model\.)?model\.(?=layers\.|embed_tokens\.|norm\.)")


def name_in_files(name: str, model: Path) -> str:
    """Takes a weight's name, with or without PEFT's prefix."""
    return _TEXT_LAYER.sub(r"\g<0>language_model.", name) if _is_nested(model) else name


def name_in_text_model(name: str) -> str:
    return name.replace("model.language_model.", "model.", 1)


def every_name(name: str, model: Path) -> set[str]:
    """Returns the names to export. PEFT reads only that of the class that its user has loaded."""
    return {name_in_files(name, model), name_in_text_model(name)} if _is_nested(model) else {name}


def targets_in_files(targets: list[str], model: Path) -> list[str]:
    """Returns PEFT's `target_modules` such that they match under either prefix."""
    return [target.removeprefix("model.") for target in targets] if _is_nested(model) else targets


@cache
def _is_nested(model: Path) -> bool:
    return model_json(model).get("model_type") in _LOADED_WITHOUT_VISION

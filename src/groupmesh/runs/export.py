"""`groupmesh export`: one of a run's steps as a Hugging Face model, or as a PEFT adapter."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.models.files import locate_model
from groupmesh.models.names import every_name, targets_in_files
from groupmesh.runs.adapters import MATRICES, SETTINGS
from groupmesh.runs.references import KeptStep, resolve_reference
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA
from groupmesh.vision.catalogue import family_of

log = logging.getLogger(__name__)


def export(
    reference: str | Path, out_dir: Path, *, adapter: bool = False, dtype: str | None = None
) -> int:
    """Writes `RUN`, `RUN@STEP` or `RUN@best`, and returns its step."""
    kept = resolve_reference(str(reference))
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise UserError(f"{out_dir} exists and is not an empty folder")
    if not adapter:
        _export_merged(kept, out_dir, dtype)
    elif dtype:
        raise UserError("--dtype is for a merged model. An adapter is written as it was trained")
    else:
        _export_adapter(kept, out_dir)
    return kept.step


def _export_adapter(kept: KeptStep, out_dir: Path) -> None:
    from safetensors.torch import save_file

    from groupmesh.models.weights import read_weights

    config = kept.directory.read().config
    if not kept.weights or kept.policy.kind != WEIGHTS_KIND_LORA:
        what = "all weights" if kept.weights else "the base model"
        raise UserError(f"--adapter: step {kept.step} of {kept.directory.root} is {what}")
    matrices = {name: _finite(kept, name, x) for name, x in read_weights(kept.policy).items()}
    folder = _model_folder(kept, weights=False)
    settings = json.loads((kept.weights / SETTINGS).read_bytes()) | {
        "base_model_name_or_path": config.model,  # In place of this machine's cache.
        "revision": config.model_revision,
        "inference_mode": True,
    }
    if isinstance(targets := settings.get("target_modules"), list):
        settings["target_modules"] = targets_in_files(targets, folder)
    if not family_of(folder, config.vision.family):
        settings["task_type"] = "CAUSAL_LM"
    with _filling(out_dir, last=SETTINGS) as draft:
        named = {
            each: matrix.clone()
            for name, matrix in matrices.items()
            for each in every_name(name, folder)
        }
        save_file(named, draft / MATRICES, {"format": "pt"})
        (draft / SETTINGS).write_text(json.dumps(settings, indent=1))
        ChatFormat.of(folder, config).tokenizer.save_pretrained(draft)


def _export_merged(kept: KeptStep, out_dir: Path, dtype_name: str | None) -> None:
    """Merges in float32, and writes in the given precision, or else in the run's."""
    import torch

    from groupmesh.models.loading import load_model, pick_device, pick_dtype, stored_parameter
    from groupmesh.models.saving import save_model
    from groupmesh.models.weights import BaseWeights, LazyWeights, read_weights, untie
    from groupmesh.vision.encoder import tower_parameters

    config, policy, folder = kept.directory.read().config, kept.policy, _model_folder(kept)
    multimodal = family_of(folder, config.vision.family) is not None
    dtype = pick_dtype(dtype_name or config.dtype, pick_device())
    with (
        _filling(out_dir, last="config.json") as draft,
        tempfile.TemporaryDirectory(dir=draft) as spill,
    ):
        cpu = torch.device("cpu")
        model = load_model(folder, dtype, cpu, multimodal=multimodal, spill=Path(spill))
        is_adapter = policy.uri and policy.kind == WEIGHTS_KIND_LORA
        if is_adapter and any(".lm_head." in name for name in read_weights(policy)):
            untie(model)
        tower = tower_parameters(model) if multimodal else ()
        base = BaseWeights(model, tower, partial(stored_parameter, model))
        chat, merged = ChatFormat.of(folder, config), base.under(policy)
        if chat.stop_ids:
            model.generation_config.eos_token_id = chat.stop_ids
        weights = LazyWeights(merged, lambda name: _finite(kept, name, merged[name]))
        save_model(model, weights, folder, draft)
        chat.tokenizer.save_pretrained(draft)
        for file in folder.glob("*processor_config.json"):
            shutil.copyfile(file, draft / file.name)
        if is_adapter and (share := base.share_kept_by_merging(policy)) < 0.9:
            log.warning(
                "merging into %s keeps about %.0f%% of what the run learnt. --adapter and "
                "--dtype float32 keep all of it",
                str(dtype).removeprefix("torch."),
                100 * share,
            )


def _model_folder(kept: KeptStep, *, weights: bool = True) -> Path:
    config = kept.directory.read().config
    return locate_model(config.model, config.model_revision, weights=weights)


def _finite(kept: KeptStep, name: str, tensor: Any) -> Any:
    if not tensor.isfinite().all():
        raise UserError(
            f"step {kept.step} of {kept.directory.root} has weights that are not finite, as in "
            f"{name}. Export an earlier step, or train with a lower trainer.learning_rate"
        )
    return tensor


@contextmanager
def _filling(out_dir: Path, last: str) -> Iterator[Path]:
    """Moves the `last` file in last, so that a folder that an interrupt left does not load."""
    is_new = not out_dir.exists()
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out_dir) as draft:
            yield Path(draft)
            for file in sorted(Path(draft).iterdir(), key=lambda file: file.name == last):
                file.rename(out_dir / file.name)
    except OSError as error:
        raise UserError(f"cannot write to {out_dir}: {error.strerror}") from None
    finally:
        if is_new:
            with suppress(OSError):  # It goes only if it has stayed empty.
                out_dir.rmdir()

"""The policy is the model being trained, with its reference model and its files of weights."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from groupmesh.config import Config
from groupmesh.errors import UserError
from groupmesh.formats.object_store import MANIFEST, push
from groupmesh.formats.policies import seal_policy, weights_file
from groupmesh.models.architecture import is_plain_decoder, is_tuned
from groupmesh.models.experts import compute_one_by_one
from groupmesh.models.files import locate_model
from groupmesh.models.grammars import Grammars
from groupmesh.models.loading import load_model, pick_dtype
from groupmesh.models.names import name_in_files
from groupmesh.models.tensor_files import TensorFiles, write_tensors
from groupmesh.runs.adapters import SETTINGS
from groupmesh.runs.directory import RunDirectory
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_FULL, WEIGHTS_KIND_LORA, PolicyVersion
from groupmesh.vision.catalogue import family_of
from groupmesh.vision.encoder import tower_parameters
from groupmesh_trainer.data.sample import Sample
from groupmesh_trainer.distributed import parts, progress
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.distributed.sharding import Grid, Scope
from groupmesh_trainer.model.attention import flash_works
from groupmesh_trainer.model.distribution import Distribution
from groupmesh_trainer.model.fused.decoder import FusedDecoder
from groupmesh_trainer.model.fused.projection import frozen_matmul
from groupmesh_trainer.model.log_probs import LogProbModel
from groupmesh_trainer.model.lora import adapter_off, add_adapter
from groupmesh_trainer.model.offload import Offload
from groupmesh_trainer.model.packing import take_packs
from groupmesh_trainer.model.start import Snapshot, load_adapter, load_whole, read_adapter
from groupmesh_trainer.model.vision import VisionInputs


class Policy:
    """Whatever is trained is kept in float32, because bfloat16 rounds small updates away.

    A critic is a second copy, with a value head in place of the LM head.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        grid: Grid | None = None,
        *,
        critic: bool = False,
        base: Any = None,
    ) -> None:
        """With a loaded `base`, the policy has modules of its own around that model's weights."""
        self._base = base
        self.device, self.ranks, self.grid = ranks.device, ranks, grid
        self.dtype = pick_dtype(config.dtype, self.device)
        self._revision, self.offload = config.model_revision, Offload()
        rollout = config.rollout
        self._distribution = Distribution(rollout.temperature, rollout.top_p, top_k=rollout.top_k)
        if critic or config.algorithm.is_supervised:
            self._distribution = Distribution(1, 1, is_value=critic)
        folder, lora = locate_model(config.model, config.model_revision), config.trainer.lora
        self._family, self._grammars = family_of(folder, config.vision.family), Grammars.of(folder)
        self._folder, self._quantized = folder, bool(config.trainer.quantization)
        if self._quantized and self._family:
            raise UserError("trainer.quantization: it is for models that take only text")
        directory = RunDirectory(Path(config.output_dir))
        self._media, start = directory.media, directory.start if config.start_from else None
        self._kind = WEIGHTS_KIND_LORA if lora else WEIGHTS_KIND_FULL
        #: So many ranks write a file of the weights each.
        self.writers = ranks.count if grid and not lora else 1
        self._scope = self._reference_scope = self._load(self.dtype if lora else torch.float32)
        self.model = self._scope.model
        if start and not lora:
            self._load_start(self.model, start, config)
        self.packed = is_tuned(self.model.config)
        self.flash = self.packed and flash_works(self.model.config, self.dtype, self.device)
        if config.trainer.gradient_checkpointing:
            _recompute_activations(self.model)
        torch.manual_seed(config.seed)
        encoder = tower_parameters(self.model) if self._family else {}
        for parameter in encoder.values():
            parameter.requires_grad_(config.vision.train_tower)
        first = read_adapter(self.model, start) if start and lora else None
        may_fuse = bool(lora) and self.packed and not (grid or self._quantized)
        by_layer = may_fuse and not is_plain_decoder(self.model.config)
        self._adapted = (
            add_adapter(self.model, lora, encoder, by_layer, self._scope) if lora else None
        )
        if first and lora:
            load_adapter(self._trained(), first, lora)
        if critic:
            _add_value_head(self.model)
        fused = None
        if by_layer and self.device.type == "cpu":
            compute_one_by_one(self.model.get_decoder(), frozen_matmul)
        elif may_fuse and not by_layer:
            fused = FusedDecoder(self.model.get_decoder(), config.trainer.gradient_checkpointing)
        self.current = self._reference = self._log_prob_model(self.model, fused)
        if config.algorithm.needs_reference and not lora and not critic:
            self._reference_scope = self._load(self.dtype).requires_grad_(False)
            reference = self._reference_scope.model
            if start:
                self._load_start(reference, start, config)
            self._reference = self._log_prob_model(reference)
        self.parameters = self._trained()
        self._first = Snapshot(self.parameters.values()) if first and not critic else None

    def log_probs(
        self,
        samples: Sequence[Sample],
        reference: bool = False,
        greedy: bool = False,
        entropy_gradient: bool = False,
        top_tokens: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns the targets' logprobs and entropies, flat. The reference is the model that the
        run began with. With `top_tokens`, each logprob is followed by those of `top_token_ids`."""
        branches = [branch for sample in samples for branch in sample.branches]
        others = [ids for s in samples for ids in s.top_token_ids or ()] if top_tokens else ()
        distribution = replace(self._distribution, entropy_gradient=entropy_gradient)
        if greedy:
            distribution = Distribution(1, 1, greedy=True)
        scope = self._reference_scope if reference else self._scope
        measure = self._reference if reference else self.current
        with (
            torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32),
            self._first_adapter() if reference and self._adapted else nullcontext(),
        ):
            log_probs, entropy = scope(lambda: measure(branches, distribution, others))
        return log_probs, entropy

    def gather(self, *, exact: bool) -> dict[str, Tensor]:
        """Returns on the host the trained weights that are this rank's to write, each one whole.

        Every rank has to call this. Unless `exact`, full weights are rounded to the precision that
        engines use.
        """
        dtype = torch.float32 if exact or self._adapted else self.dtype
        tensors, loads = {}, [0] * self.writers
        for name, parameter in self.parameters.items():
            writer = loads.index(min(loads))
            loads[writer] += parameter.numel()
            progress.tick()
            with self.offload.borrowed(parameter):
                value = parts.whole(parameter.detach().to(dtype))
                if self.ranks.rank == writer:
                    tensors[name] = value.to("cpu", copy=exact)
        return tensors

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
        """Writes what `gather` gave this rank, and returns the file's digest by its name."""
        if self.ranks.rank >= self.writers:
            return {}
        folder.mkdir(parents=True, exist_ok=True)
        file = weights_file(folder, self._kind, self.ranks.rank, self.writers)
        named = {name_in_files(name, self._folder): value for name, value in tensors.items()}
        return {file.name: write_tensors(file, named)}

    def seal(self, folder: Path, version: PolicyVersion, digests: dict[str, str]) -> PolicyVersion:
        """Makes the folder a policy version, once every rank has written its file."""
        if self._adapted:
            self._adapted.peft_config["default"].save_pretrained(folder)
        described = PolicyVersion(kind=self._kind, base_revision=self._revision or "")
        described.MergeFrom(version)
        return seal_policy(folder, described, digests)

    def publish(
        self, folder: Path, version: PolicyVersion, digests: dict[str, str]
    ) -> PolicyVersion:
        """Seals the folder, and stores what the writers of its weights have not."""
        sealed = self.seal(folder, version, digests)
        for file in filter(Path.exists, (folder / SETTINGS, folder / MANIFEST)):
            push(file)
        return sealed

    def restore(self, paths: Sequence[Path]) -> None:
        files = TensorFiles(paths)
        for name, parameter in self.parameters.items():
            key = name if name in files else name_in_files(name, self._folder)
            parts.read_part(parameter, files, key)

    def frozen_parameters(self) -> list[Tensor]:
        """Returns those that are this policy's alone."""
        models = (self._scope, self._reference_scope) if self._base is None else ()
        return [p for model in models for p in model.parameters() if not p.requires_grad]

    def _trained(self) -> dict[str, Tensor]:
        return {
            name.replace(".default.", "."): parameter  # As PEFT names them in its files.
            for name, parameter in (self._adapted or self.model).named_parameters()
            if parameter.requires_grad
        }

    def _first_adapter(self) -> AbstractContextManager[None]:
        return self._first.swapped_in() if self._first else adapter_off(self.model)

    def _load_start(self, model: Any, start: Path, config: Config) -> None:
        tower = tower_parameters(model) if self._family else {}
        load_whole(model, start, tower, config.vision.train_tower)

    def _load(self, dtype: torch.dtype) -> Scope:
        scope, multimodal, distribute = Scope(), bool(self._family), None
        if self.grid:
            distribute = partial(
                self.grid.distribute, scope=scope, dtype=self.dtype, multimodal=multimodal
            )
        if self._base is not None:
            return Scope(sharing_weights(self._base))
        options: dict[str, Any] = {"multimodal": multimodal, "nf4": self._quantized}
        scope.model = load_model(self._folder, dtype, self.device, distribute=distribute, **options)
        return scope

    def _log_prob_model(self, model: Any, fused: FusedDecoder | None = None) -> LogProbModel:
        vision = VisionInputs(model, self._family, self._media) if self._family else None
        if self.packed:
            take_packs(model.get_decoder())
        is_plain = type(model.get_output_embeddings()) is torch.nn.Linear
        has_frozen_head = self.packed and self._adapted is not None and is_plain and not self.grid
        return LogProbModel(
            model,
            self.device,
            self.packed,
            vision,
            fused,
            self.flash,
            self._grammars,
            has_frozen_head,
        )


def sharing_weights(model: Any) -> Any:
    """Copies a model's modules, and none of its tensors' memory."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    memo |= {id(p): torch.nn.Parameter(p.data) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def _add_value_head(model: Any) -> None:
    """Replaces the LM head by one with a single output, which starts at 0."""
    weight = model.get_output_embeddings().weight
    if weight is not model.get_input_embeddings().weight:
        weight.requires_grad_(False)  # FSDP still holds it.
    head = torch.nn.Linear(weight.shape[1], 1, device=weight.device, dtype=torch.float32)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    model.set_output_embeddings(head)


def _recompute_activations(model: Any) -> None:
    """Turns on gradient checkpointing. The layers alone enter training mode, with no dropout."""
    if not model.supports_gradient_checkpointing:
        raise UserError("trainer.gradient_checkpointing: this model does not support it")
    # transformers renamed the method, and warns about the old name.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True
            for name, value in list(vars(module).items()):
                if "dropout" in name and isinstance(value, float):
                    setattr(module, name, 0.0)

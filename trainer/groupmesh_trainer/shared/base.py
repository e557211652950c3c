"""The base model, which is loaded once, and what the adapters on it may be."""

from pathlib import Path

from groupmesh.config import Config
from groupmesh.errors import UserError
from groupmesh.models.architecture import is_plain_decoder
from groupmesh.models.cuda import use_device
from groupmesh.models.files import locate_model, model_limits
from groupmesh.models.loading import load_model, one_thread, pick_device, pick_dtype
from groupmesh.v1.adapters_pb2 import GetBaseModelResponse
from groupmesh.vision.catalogue import family_of
from groupmesh_trainer.distributed.sharding import Scope
from groupmesh_trainer.model.fused.decoder import FusedDecoder
from groupmesh_trainer.model.lora import adaptable_layers


class Base:
    def __init__(self, config: Config, storage: Path, max_tokens: int) -> None:
        """The config is a shared engine's, so its rank is the highest that engines take."""
        self.folder, self.storage = locate_model(config.model), storage
        if family_of(self.folder, config.vision.family):
            raise UserError("model: the shared trainer is for models that take only text")
        self.device, self.limits = pick_device(), model_limits(self.folder)
        use_device(self.device)
        dtype = pick_dtype(config.dtype, self.device)
        with one_thread():
            self.model = load_model(self.folder, dtype, self.device)
        self.description = GetBaseModelResponse(
            model=config.model,
            dtype=str(dtype).removeprefix("torch."),
            max_tokens=max_tokens,
            max_rank=config.trainer.lora.rank if config.trainer.lora else 0,
        )
        for name, layer in adaptable_layers(self.model, (), Scope()).items():
            part = "mlp" if ".mlp." in name or "feed_forward" in name else "attention"
            is_output = layer is self.model.get_output_embeddings()
            self.description.layers[name.rpartition(".")[2]] = "output" if is_output else part
        if is_plain_decoder(self.model.config):  # This joins its projections, once for all.
            FusedDecoder(self.model.get_decoder(), recompute=False)

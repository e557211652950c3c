"""Starts `vllm serve` on a private socket, since its control routes take no key."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from groupmesh.config import Config
from groupmesh.config.shared_engine import is_shared_engine
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.formats.model_json import model_json
from groupmesh.memory.machine import this_machine
from groupmesh.memory.sizing import engine_share
from groupmesh.models.files import model_limits
from groupmesh.process.hardware import find_program, gpu_ids, gpus_of_engine, shares_gpu
from groupmesh.process.tether import tethered
from groupmesh.vision.family import Family
from groupmesh_services.engine.untied import is_tied, untied_view

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_ATTENTION = ("qkv_proj", "o_proj")
_DENSE = (*_ATTENTION, "gate_up_proj", "down_proj")
_HYBRID = (*_DENSE, "in_proj_qkvz", "in_proj_ba", "out_proj")
# vLLM's names for the layers that an adapter may reach. The experts then keep its fastest kernels.
_ADAPTED = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma3_text"), _DENSE),
    **dict.fromkeys(("mixtral", "gpt_oss"), _ATTENTION),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _HYBRID),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), (*_HYBRID, "shared_expert_gate")),
    "qwen3_moe": _DENSE,
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # One that was exported for another server would lock us out of this one.
    "VLLM_API_KEY": "",
}
_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Its further processes poll each other, and so take the cores that should compute.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_ON_A_GPU = {
    # FlashInfer compiles its sampler at first use, and cannot give the logprobs that we ask for.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def _dtype(config: Config) -> str:
    """Resolves `auto` as the trainer does. vLLM would take the model's dtype, which may differ."""
    return this_machine().dtype("auto") if config.dtype == "auto" else config.dtype


def _has_nvcc() -> bool:
    """Looks for the CUDA compiler where FlashInfer does."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return bool(shutil.which(f"{home}/bin/nvcc"))
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def _without_flashinfer(gpu: str, given: list[str]) -> list[str]:
    """Chooses Triton wherever vLLM would take a kernel that FlashInfer builds with nvcc: for linear
    attention, and for all attention at compute capability 10. The user's own choice stands."""
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capability = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    is_chosen = any(argument.startswith(("--attention", "-ac")) for argument in given)
    arguments = ["--gdn-prefill-backend=triton"]
    if capability.startswith("10.") and not is_chosen:
        arguments += ["--attention-backend=TRITON_ATTN"]
    return arguments


def adapted_layers(model: Path, family: Family | None) -> tuple[str, ...]:
    """Returns the layers that take adapters, if they are known. Otherwise vLLM prepares the output
    layer for them too, and then dies of a request for a prompt's logprobs."""
    return () if family else _ADAPTED.get(model_json(model).get("model_type", ""), ())


def adapts_output_layer(model: Path, config: Config, on_gpu: bool) -> bool:
    """On a GPU, a shared engine is always ready for it, since Tinker's adapters have one."""
    is_shared = on_gpu and is_shared_engine(config)
    is_known = model_json(model).get("model_type") in ("llama", "mistral", "qwen2", "qwen3")
    lora = config.trainer.lora
    return bool(lora and ("lm_head" in (lora.targets or ()) or (is_shared and is_known)))


def serve_arguments(
    model: Path, config: Config, on_gpu: bool, family: Family | None = None
) -> list[str]:
    settings, rollout, lora = config.engine, config.rollout, config.trainer.lora
    # To score a whole sequence, it needs room for one more token.
    length = rollout.prompt_length + rollout.response_length + bool(config.teacher)
    dtype = _dtype(config)
    given = {argument.partition("=")[0].replace("_", "-") for argument in settings.arguments}
    if on_gpu and lora and dtype == "float32" and "--dtype" not in given:
        raise UserError(
            "dtype: on a GPU vLLM takes no adapter in float32. Set dtype to float16, or to "
            "bfloat16 if the GPU has it, or engine.kind to builtin"
        )
    arguments = [
        str(model),
        f"--served-model-name={settings.served_model or config.model}",
        f"--max-model-len={min(length, model_limits(model).context or length)}",
        f"--max-num-seqs={settings.max_requests}",
        f"--dtype={dtype}",
        "--generation-config=vllm",
        "--logprobs-mode=processed_logprobs",
        "--structured-outputs-config.backend=guidance",
        "--enable-scale-out",
        "--enable-prompt-tokens-details",
        "--disable-uvicorn-access-log",
    ]
    if settings.tensor_parallel > 1:
        arguments += [f"--tensor-parallel-size={settings.tensor_parallel}"]
        arguments += ["--enable-expert-parallel"] * settings.expert_parallel
    if lora:
        rank = next((rank for rank in _LORA_RANKS if rank >= lora.rank), lora.rank)
        slots = rollout.max_staleness + 2
        arguments += ["--enable-lora", f"--max-lora-rank={rank}", f"--max-loras={slots}"]
        if layers := adapted_layers(model, family):
            arguments += ["--lora-target-modules", *layers]
            arguments += ["lm_head"] * adapts_output_layer(model, config, on_gpu)
        if "--max-loras" not in given:
            # Also room for the four idle ones that `Policies` keeps. vLLM reads an adapter that it
            # has evicted from the disk again, and dies if the trainer has deleted it.
            arguments += [f"--max-cpu-loras={slots + 4}"]
    if family:
        options = family.processor_options(config.vision.max_pixels)
        arguments += [f"--mm-processor-kwargs={json.dumps(options)}"]
        arguments += ['--limit-mm-per-prompt={"video": 0}']
        if lora and config.vision.train_tower:
            arguments += ["--enable-tower-connector-lora"]
    elif "vision_config" in model_json(model):
        arguments += ["--language-model-only"]
    if not on_gpu:
        return [*arguments, "--enforce-eager", "--block-size=32", *settings.arguments]
    share = engine_share(config, len(gpu_ids()))
    sleeping = ["--enable-sleep-mode"] if shares_gpu(config) else []
    return [*arguments, f"--gpu-memory-utilization={share}", *sleeping, *settings.arguments]


class VllmProcess:
    def __init__(self, model: Path, config: Config, index: int, family: Family | None) -> None:
        if not (program := find_program(config.engine.command)):
            raise UserError(
                f"engine.command: there is no {config.engine.command}. Install vLLM with `pip "
                "install '.[vllm]'` in groupmesh's folder, or give the path of another `vllm` here"
            )
        gpus = gpus_of_engine(config.engine, index)
        self._folder = tempfile.TemporaryDirectory(prefix="groupmesh-")
        self._unties = not gpus and is_tied(model)
        served = self.view_of(model, "base")
        path, *options = serve_arguments(served, config, bool(gpus), family)
        self._environment = {**(_ON_A_GPU if gpus else _ON_A_CPU), **os.environ, **_ENVIRONMENT}
        if gpus:
            self._environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            if not _has_nvcc():
                options = [*_without_flashinfer(gpus[0], config.engine.arguments), *options]
        self._command = [program, "serve", path, *options]
        # FlashInfer builds kernels with the `ninja` on PATH, and vLLM's environment has one.
        self._environment["PATH"] = os.pathsep.join(
            [str(Path(program).resolve().parent), *os.get_exec_path()]
        )
        self._process: subprocess.Popen[bytes] | None = None

    def view_of(self, weights: Path, name: str = "latest") -> Path:
        """Returns the folder to give this server in place of a folder of whole weights."""
        return untied_view(weights, Path(self._folder.name, name)) if self._unties else weights

    async def start(self) -> str:
        """Starts the server, and returns the path of its socket."""
        socket = f"{self._folder.name}/vllm"
        command = tethered(*self._command, f"--uds={socket}", with_descendants=True)
        self._process = subprocess.Popen(command, env=self._environment, stdin=subprocess.DEVNULL)
        return socket

    def check(self) -> None:
        if self._process and (code := self._process.poll()) is not None:
            raise GroupmeshError(f"vLLM ended with exit code {code}")

    def is_stopped(self) -> bool:
        """Tells if a signal has stopped any of its processes."""
        with suppress(psutil.Error):
            if self._process:
                parent = psutil.Process(self._process.pid)
                family = parent, *parent.children(recursive=True)
                return any(process.status() == psutil.STATUS_STOPPED for process in family)
        return False

    async def stop(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(self._process.pid)
                for process in (*parent.children(recursive=True), parent):
                    process.kill()
            await asyncio.to_thread(self._process.wait)
        self._folder.cleanup()

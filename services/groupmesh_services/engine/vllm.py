"""vLLM as an engine, over its HTTP routes. The engines' contract tests pin what they do."""

import asyncio
import json
import logging
import os
import re
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import safetensors
from packaging.version import Version

from groupmesh.config import Config
from groupmesh.engines import Engine, WeightsLost
from groupmesh.errors import GroupmeshError, UserError, describe
from groupmesh.formats.policies import check_digest, weights_files
from groupmesh.models.names import name_in_files
from groupmesh.process.entry import warn_user
from groupmesh.process.hardware import gpu_ids
from groupmesh.protocol.sampling import FEATURES, IMPOSSIBLE
from groupmesh.protocol.seeds import derive_seed
from groupmesh.server.statuses import Refusal
from groupmesh.v1.engines_pb2 import EngineStatus
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, PolicyVersion, Sampling
from groupmesh.vision.catalogue import TEXT_ONLY, family_of
from groupmesh_services.engine.policies import is_adapter
from groupmesh_services.engine.vllm_images import VllmImages
from groupmesh_services.engine.vllm_process import VllmProcess, adapted_layers, adapts_output_layer
from groupmesh_services.engine.vllm_watch import until_frozen

log = logging.getLogger(__name__)
# The first has been run. The routes and flags of the last have been compared with it.
_OLDEST, _NEWEST = "0.32", "0.36"
_GAUGE = re.compile(r"^vllm:(num_requests_waiting|kv_cache_usage_perc)\{.*\} (\S+)$", re.MULTILINE)
_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}
_CODES = {400: grpc.StatusCode.INVALID_ARGUMENT, 503: grpc.StatusCode.UNAVAILABLE}


class VllmEngine(Engine):
    def __init__(self, model: Path, config: Config, index: int = 0) -> None:
        super().__init__(model)
        self._settings = settings = config.engine
        self._name = settings.served_model or config.model
        family = family_of(model, config.vision.family)
        self._images = VllmImages(model, family) if family else None
        self._process = None if settings.urls else VllmProcess(model, config, index, family)
        on_gpu, is_listed = bool(gpu_ids()), self._process and adapted_layers(model, family)
        self._ignores_head = is_listed and not adapts_output_layer(model, config, on_gpu)
        may_score = not config.trainer.lora or (is_listed and (self._ignores_head or on_gpu))
        self.features = FEATURES if may_score else FEATURES - {"prompt_logprobs"}
        self._url = (
            settings.urls[index].rstrip("/").removesuffix("/v1") if settings.urls else "http://vllm"
        )
        # What vLLM should report as its weights. None until they have been replaced.
        self._version: str | None = None
        self._deadline, self._requests = config.recovery.deadline, 0
        self._frozen: asyncio.Task[str] | None = None

    async def start(self) -> None:
        key = os.path.expandvars(self._settings.api_key or "")
        socket = await self._process.start() if self._process else None
        self._http = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket, limit=0)
            if socket
            else aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(),
        )
        while True:
            try:
                version = (await self._call("/version"))["version"]
                break
            except Refusal as refusal:
                if not self._process:
                    raise UserError(f"engine.urls: {refusal}") from None
                self._process.check()
                await asyncio.sleep(0.25)
        if not Version(_OLDEST).release <= Version(version).release[:2] <= Version(_NEWEST).release:
            warn_user(
                f"this is vLLM {version}, and groupmesh is written for {_OLDEST} to {_NEWEST}"
            )
        try:
            await self._check_server()
        except Refusal as refusal:
            raise UserError(f"engine: {refusal}. docs/engines.md says how to start vLLM") from None
        if self._process:
            signs = self._metrics, lambda: self._requests > 0, self._process.is_stopped
            self._frozen = asyncio.create_task(until_frozen(*signs, self._deadline))

    async def _check_server(self) -> None:
        served = {entry["id"]: entry for entry in (await self._call("/v1/models"))["data"]}
        if self._name not in served:
            raise UserError(
                f"engine.served_model: vLLM serves {', '.join(served)}, not {self._name}"
            )
        self.context_length = served[self._name].get("max_model_len")
        # A server that outlived an earlier engine may be asleep, or hold a run's weights.
        if (await self._call("/is_sleeping"))["is_sleeping"]:
            await self.wake()
        await self._call("/resume", {})
        if str((await self._call("/weight_info")).get("weight_version")).startswith("groupmesh-"):
            await self.load(PolicyVersion(), self.model)
        # Raw logprobs ignore temperature and top_p, which would bias every ratio without a sign.
        tempered = Sampling(temperature=1, top_p=1e-9, max_tokens=1)
        async for response in self.generate(GenerateRequest(token_ids=[1, 2], sampling=tempered)):
            if response.logprobs[0] < -1e-4:
                raise UserError("engine: start vLLM with --logprobs-mode processed_logprobs")

    async def load(self, policy: PolicyVersion, folder: Path) -> None:
        # Checked here, because a folder without weights kills vLLM at its next request.
        if policy.uri:
            await asyncio.to_thread(check_digest, policy, folder)
            for file in weights_files(folder, policy.kind):
                await asyncio.to_thread(self._check_names, file)
        if is_adapter(policy):
            await self.unload(policy)
            await self._call(
                "/v1/load_lora_adapter", {"lora_name": _label(policy), "lora_path": str(folder)}
            )
            return
        if self._process:
            folder = await asyncio.to_thread(self._process.view_of, folder)
        await self._call("/pause?mode=wait", {})
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            await self._call("/collective_rpc", reload)
            await self._call("/update_weight_version", {"new_version": _label(policy)})
            self._version = _label(policy)
            await self._call("/reset_prefix_cache", {})  # Only frees memory: see cache_salt.
        finally:
            await self._call("/resume", {})

    async def unload(self, policy: PolicyVersion) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": _label(policy)}, tolerate=404)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        streaming = request.chunk_tokens > 0
        body = self._body(request) | await self._image_fields(request)
        if streaming and self._version:  # A stream names its weights only at its end.
            self._check_version((await self._call("/weight_info")).get("weight_version"))
        self._requests += 1
        try:
            async with self._http.post(f"{self._url}/inference/v1/generate", json=body) as reply:
                if reply.status == 404 and is_adapter(request.policy):
                    raise WeightsLost
                await _require_ok(reply)
                if not streaming:
                    whole = await reply.json()
                    for stretch in whole["choices"][0].get("weight_versions") or ():
                        self._check_version(stretch["version"])
                    yield _extended(GenerateResponse(), whole, request)
                    return
                response = GenerateResponse()
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        _extended(response, json.loads(line[6:]), request)
                    if (
                        len(response.token_ids) >= request.chunk_tokens
                        and not response.finish_reason
                    ):
                        yield response
                        response = GenerateResponse()
                if not response.finish_reason:
                    raise Refusal(grpc.StatusCode.UNAVAILABLE, "vLLM's stream broke off")
                yield response
        except aiohttp.ClientError as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"vLLM: {describe(error)}") from error
        finally:
            self._requests -= 1

    async def _metrics(self) -> str:
        async with self._http.get(f"{self._url}/metrics") as reply:
            await _require_ok(reply)
            return await reply.text()

    async def status(self) -> EngineStatus:
        if self._process:
            self._process.check()
        if self._frozen and self._frozen.done():
            raise GroupmeshError(self._frozen.result())
        gauges = {name: float(value) for name, value in _GAUGE.findall(await self._metrics())}
        return EngineStatus(
            waiting=int(gauges.get("num_requests_waiting", 0)),
            cache_use=gauges.get("kv_cache_usage_perc", 0),
        )

    async def sleep(self) -> None:
        await self._call("/sleep?level=1", {})

    async def wake(self) -> None:
        await self._call("/wake_up", {})

    async def close(self) -> None:
        if self._frozen:
            self._frozen.cancel()
        if hasattr(self, "_http"):
            await self._http.close()
        if self._process:
            await self._process.stop()

    async def _image_fields(self, request: GenerateRequest) -> dict[str, Any]:
        if not request.media:
            return {}
        try:
            if not self._images:
                raise ValueError(TEXT_ONLY)
            return await asyncio.to_thread(self._images.fields, request)
        except ValueError as error:
            raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, f"media: {error}") from None

    def _body(self, request: GenerateRequest) -> dict[str, Any]:
        """Builds vLLM's request with every setting, so that none comes from the model's files."""
        sampling = request.sampling
        return {
            "model": _label(request.policy) if is_adapter(request.policy) else self._name,
            "token_ids": list(request.token_ids),
            "stream": request.chunk_tokens > 0,
            **({"stream_options": {"include_usage": True}} if request.chunk_tokens else {}),
            # Clearing the prefix cache can fail and answer 200, so versions never share it.
            # A team's name has a slash, which vLLM refuses here.
            "cache_salt": f"{_label(request.policy)}-{derive_seed(request.team):x}",
            "sampling_params": {
                "n": 1,
                "max_tokens": max(sampling.max_tokens, 1),
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "min_p": 0,
                "presence_penalty": 0,
                "frequency_penalty": 0,
                "repetition_penalty": 1,
                "seed": request.seed % 2**63,
                "stop_token_ids": list(request.stop_token_ids),
                "ignore_eos": True,
                # It lists the sampled token first, in place of the last of the likeliest.
                "logprobs": sampling.top_logprobs and sampling.top_logprobs + 1,
                "prompt_logprobs": 0 if request.prompt_logprobs else None,
                "detokenize": False,
                "structured_outputs": {"grammar": request.grammar} if request.grammar else None,
            },
        }

    def _check_names(self, weights: Path) -> None:
        with safetensors.safe_open(weights, "numpy") as file:
            names = set(file.keys())
        if self._ignores_head and any(".lm_head.lora" in name for name in names):
            raise GroupmeshError(
                "this vLLM would ignore the adapter of the output layer. Train without that "
                "(train_unembed=False), or start the engine with trainer.lora.targets=[lm_head]"
            )
        if wrong := next((n for n in names if name_in_files(n, self.model) not in names), None):
            raise GroupmeshError(
                f"vLLM would ignore {wrong} in {weights}. `groupmesh export` renames it, and "
                "engine.kind: builtin reads it as it is"
            )

    def _check_version(self, reported: str | None) -> None:
        """Raises WeightsLost if vLLM has other weights, as it does after an unnoticed restart."""
        if self._version and reported != self._version:
            raise WeightsLost

    async def _call(self, path: str, body: Any = None, tolerate: int = 0) -> Any:
        try:
            async with self._http.request(
                "GET" if body is None else "POST", self._url + path, json=body
            ) as reply:
                if reply.status != tolerate:
                    await _require_ok(reply)
                return await reply.json() if reply.content_type == "application/json" else None
        except aiohttp.ClientError as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"vLLM: {describe(error)}") from error


def _label(policy: PolicyVersion) -> str:
    return f"groupmesh-{derive_seed(policy.uri, policy.digest):x}" if policy.uri else "base"


async def _require_ok(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        reason = f"vLLM answered {reply.url.path} with {reply.status} {await reply.text():.300}"
        raise Refusal(_CODES.get(reply.status, grpc.StatusCode.INTERNAL), reason)


def _extended(
    response: GenerateResponse, chunk: dict[str, Any], request: GenerateRequest
) -> GenerateResponse:
    if "error" in chunk:
        raise Refusal(grpc.StatusCode.INTERNAL, f"vLLM: {chunk['error']!s:.300}")
    if count := request.prompt_logprobs:
        scored = zip(chunk["prompt_logprobs"][-count:], request.token_ids[-count:], strict=True)
        response.prompt_logprobs.extend(found[str(token)]["logprob"] for found, token in scored)
        if not request.sampling.max_tokens:  # vLLM has sampled one token all the same.
            response.finish_reason = FINISH_REASON_LENGTH
            return response
    for choice in chunk["choices"]:
        response.token_ids.extend(choice["token_ids"] or ())
        for position in (choice.get("logprobs") or {}).get("content") or ():
            response.logprobs.append(position["logprob"])
            if count := request.sampling.top_logprobs:
                _add_likeliest(response, position["top_logprobs"], count)
        if reason := choice.get("finish_reason"):
            if reason not in _REASONS:
                raise Refusal(grpc.StatusCode.UNAVAILABLE, f"vLLM ended the sample: {reason}")
            response.finish_reason = _REASONS[reason]
    usage, expected = chunk.get("usage") or {}, len(request.token_ids)
    if request.media and usage.get("prompt_tokens", expected) != expected:
        raise Refusal(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"vLLM made {usage['prompt_tokens']} tokens of a prompt of {expected}. "
            "Its --mm-processor-kwargs must size images as vision.max_pixels does",
        )
    details = usage.get("prompt_tokens_details") or {}
    response.cached_tokens += details.get("cached_tokens") or 0
    return response


def _add_likeliest(response: GenerateResponse, listed: list[dict[str, Any]], count: int) -> None:
    for entry in sorted(listed, key=lambda entry: -entry["logprob"])[:count]:
        response.top_token_ids.append(entry["token_id"])
        response.top_logprobs.append(max(entry["logprob"], IMPOSSIBLE))

"""What a JSON schema costs each engine: 32 prompts, with 128 tokens in every sample."""

import argparse
import itertools
import statistics
import time
from pathlib import Path

from benchmarks.common import arithmetic_config
from groupmesh import rpc
from groupmesh.config import Config, load_config
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.local.preflight import pin_model
from groupmesh.models.chat import ChatFormat
from groupmesh.tools.constraints import ToolChoice, reply_grammar
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub

SAMPLES, TOKENS, ROUNDS, TARGET = 32, 128, 5, 0.15
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
_ITEM = {"properties": _PERSON, "required": list(_PERSON), "additionalProperties": False}
# No sample can end early.
SCHEMA = {"type": "array", "items": {"type": "object", **_ITEM}, "minItems": TOKENS}
_NUMBERS = itertools.count(1000)  # So that no two samples share their work.


async def _seconds(address: str, chat: ChatFormat, grammar: str) -> float:
    requests = [
        GenerateRequest(
            token_ids=chat.encode([{"role": "user", "content": f"List {n} people in JSON."}]),
            sampling={"temperature": 1, "top_p": 1, "max_tokens": TOKENS},
            grammar=grammar,
            seed=n,
        )
        for n in itertools.islice(_NUMBERS, SAMPLES)
    ]
    async with rpc.connect(address) as channel:
        stub, started = GenerationServiceStub(channel), time.monotonic()
        replies = await rpc.gather(rpc.collect(stub.Generate, request) for request in requests)
    assert all(len(r.token_ids) == TOKENS and r.constrained == bool(grammar) for (r,) in replies)
    return time.monotonic() - started


def _rates(config: Config) -> list[float]:
    """Returns the median tokens a second of alternating rounds, without the schema and with it."""
    chat = ChatFormat(pin_model(config))
    grammars = "", reply_grammar(chat, "hermes", SCHEMA, [], ToolChoice(), "none")
    with scratch_folder() as scratch, Mesh(scratch, scratch / "logs", queues=False) as mesh:
        mesh.start_engines(config)
        mesh.wait_for("engine", "gateway")
        _, *rounds = (
            [mesh.supervisor.watch(_seconds(mesh.address["gateway"], chat, g)) for g in grammars]
            for _ in range(ROUNDS + 1)
        )
    return [SAMPLES * TOKENS / statistics.median(taken) for taken in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, default=Path(".venv-vllm/bin/vllm"))
    vllm, slowdowns = parser.parse_args().vllm.absolute(), []
    for kind, *more in (["builtin"], ["vllm", f"engine.command={vllm}"]):
        with scratch_folder() as folder:
            overrides = [f"rollout.response_length={TOKENS}", f"engine.kind={kind}", *more]
            free, bound = _rates(load_config(arithmetic_config(folder, None), overrides))
        slowdowns.append(1 - bound / free)
        print(
            f"{kind}: {free:.0f} tokens a second, {bound:.0f} with a schema: {-slowdowns[-1]:+.1%}"
        )
    raise SystemExit(max(slowdowns) > TARGET)


if __name__ == "__main__":
    main()

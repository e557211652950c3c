"""Questions that need torch. Another process answers them, so that the asker need not hold it."""

import json
import subprocess
import sys
from collections import Counter
from typing import Any

from groupmesh.errors import GroupmeshError, UserError, describe
from groupmesh.process.tether import python_module


def ask(question: str, *arguments: str) -> Any:
    command = python_module(__name__, question, *arguments)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise GroupmeshError(f"torch does not start: {result.stderr[-2000:]}")
    reply = json.loads(result.stdout.splitlines()[-1])
    if "refusal" in reply:
        raise UserError(reply["refusal"])
    return reply["answer"]


def _card() -> dict[str, Any]:
    """Describes this machine's GPU that has the least memory."""
    import torch

    from groupmesh.models.cuda import require_usable_gpus
    from groupmesh.models.loading import pick_device, pick_dtype

    require_usable_gpus()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    card = min(cards, key=lambda properties: properties.total_memory)
    has_bfloat16 = pick_dtype("auto", pick_device()) == torch.bfloat16
    return {"name": card.name, "capacity": card.total_memory, "has_bfloat16": has_bfloat16}


def _sizes(folder: str, inputs: str) -> tuple[int, int, Counter[str]]:
    """Counts all parameters, the experts', and each kind of linear layer's inputs plus outputs."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.pytorch_utils import Conv1D

    from groupmesh.models.experts import expert_parameters

    loader = AutoModelForCausalLM if inputs == "text" else AutoModelForImageTextToText
    try:
        with torch.device("meta"):
            model = loader.from_config(AutoConfig.from_pretrained(folder))
    except Exception as error:
        reason = describe(error).splitlines()[0]
        raise UserError(f"model: {folder} does not load as a causal model: {reason}") from None
    widths: Counter[str] = Counter()
    for name, layer in model.get_decoder().named_modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer is not model.get_output_embeddings():
            widths[name.rpartition(".")[2]] += sum(layer.weight.shape)
    return (
        sum(parameter.numel() for parameter in model.parameters()),
        expert_parameters(model),
        widths,
    )


def _answer(question: str, *arguments: str) -> dict[str, Any]:
    try:
        return {"answer": _card() if question == "card" else _sizes(*arguments)}
    except UserError as error:
        return {"refusal": str(error)}


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:])))

"""Turns Tinker's batches into the trainer's samples, and its logprobs into Tinker's output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from groupmesh.server.statuses import require
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1 import tinker_pb2 as tinker

_FLOAT32 = 1
_DTYPES = {_FLOAT32: "<f4", 2: "<i8", 3: "<i4"}
_COLUMNS = {"weights": "weights", "advantages": "advantages", "logprobs": "sampler_log_probs"}
_MOST_DATA = 2**14


def to_request(batch: tinker.TinkerBatch, request: Any) -> None:
    """Fills a ForwardRequest or a ForwardBackwardRequest."""
    require(not batch.head_losses, "head_losses is not supported")
    require(len(batch.data) <= _MOST_DATA, f"a request takes {_MOST_DATA:,} data")
    request.loss.name = batch.loss_fn
    request.loss.options.update(batch.loss_fn_config)
    for key, option in batch.loss_fn_config_v2.items():
        require(option.HasField("number"), f"loss_fn_config: {key:.80} is not supported")
        request.loss.options[key] = option.number
    for number, datum in enumerate(batch.data):
        _fill(request.samples.add(), datum, f"datum {number}")


def to_output(columns: Sequence[pb.Column], metrics: Mapping[str, float]) -> tinker.TinkerOutput:
    ends = np.cumsum([0, *(4 * len(column.values) for column in columns)], dtype="<i8")
    data = b"".join(np.array(column.values, "<f4").tobytes() for column in columns)
    rows = tinker.TinkerRows(data=data, offsets=ends.tobytes(), dtype=_FLOAT32)
    return tinker.TinkerOutput(
        loss_fn_output_type="ArrayRecord",
        loss_fn_outputs=[tinker.TinkerRecord(fields={"logprobs": rows}, num_datums=len(columns))],
        metrics={f"{name}:sum": value for name, value in metrics.items()},
    )


def _fill(sample: pb.TrainingSample, datum: tinker.TinkerDatum, where: str) -> None:
    require(not datum.head_loss_fn_inputs, f"{where}: head_loss_fn_inputs is not supported")
    is_text = all(chunk.HasField("encoded_text") for chunk in datum.model_input)
    require(is_text, f"{where}: images and audio are not supported")
    content = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    require(content and not len(content) % 4, f"{where}: model_input has no tokens")
    ids, given = np.frombuffer(content, "<i4").tolist(), datum.loss_fn_inputs
    require("target_tokens" in given, f"{where}: target_tokens is required")
    labels = _values(given["target_tokens"], len(ids), f"{where}: target_tokens")
    are_ids = labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < 2**31
    require(are_ids, f"{where}: target_tokens must be token ids")
    # Every position predicts, so one token that is never read follows the last.
    tokens, targets = [*ids[1:], 0], range(len(ids))
    sample.branches.add(prompt=ids[:1], tokens=tokens, targets=targets, labels=labels.tolist())
    for name in given.keys() - {"target_tokens"}:
        require(name in _COLUMNS, f"{where}: loss_fn_inputs: {name:.80} is not supported")
        values = _values(given[name], len(ids), f"{where}: {name}")
        sample.columns[_COLUMNS[name]].values.extend(values.tolist())


def _values(tensor: tinker.TinkerTensor, count: int, where: str) -> Any:
    is_plain = not tensor.HasField("sparse_csr") and len(tensor.shape) <= 1
    require(is_plain, f"{where}: sparse tensors and those of two dimensions are not supported")
    require(tensor.dtype in _DTYPES, f"{where}: its dtype is not supported")
    dtype = np.dtype(_DTYPES[tensor.dtype])
    size = len(tensor.dense) / dtype.itemsize
    require(size == count, f"{where}: it has {size:g} values for {count} tokens")
    return np.frombuffer(tensor.dense, dtype)

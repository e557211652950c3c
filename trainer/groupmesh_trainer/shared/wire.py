"""Turns samples into messages, and messages from anybody into samples that are safe to compute."""

from array import array
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from groupmesh.models.files import ModelLimits
from groupmesh.protocol.sampling import MAX_GRAMMAR_BYTES
from groupmesh.server.statuses import require
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh_trainer.data.sample import Branch, Constraint, Sample

_MOST_COLUMNS, _MOST_TOP_TOKENS, _LONGEST_NAME = 16, 20, 1000


def to_message(sample: Sample) -> pb.TrainingSample:
    message = pb.TrainingSample(
        label=sample.label,
        top_token_ids=chain.from_iterable(sample.top_token_ids or ()),
        top_logprobs=chain.from_iterable(sample.top_log_probs or ()),
        routing_hashes=sample.routing_hashes,
    )
    for branch in sample.branches:
        spans = [pb.GrammarSpan(**constraint._asdict()) for constraint in branch.constraints]
        ids = {name: getattr(branch, name) for name in ("prompt", "tokens", "targets", "labels")}
        message.branches.add(**ids, constraints=spans)
    for name, column in sample.columns.items():
        if name != "weights" or sample.weights is not None:
            message.columns[name].values.extend(column)
    return message


def to_sample(
    message: pb.TrainingSample, limits: ModelLimits, most_tokens: int, where: str
) -> Sample:
    """Checks sizes first, so that a refusal costs little."""
    branches, context = message.branches, min(limits.context or most_tokens, most_tokens)
    require(0 < len(branches) <= most_tokens, f"{where}: it needs a branch")
    lengths = [len(branch.prompt) + len(branch.tokens) - 1 for branch in branches]
    require(
        max(lengths) <= context and sum(lengths) <= 4 * most_tokens,
        f"{where}: it has {sum(lengths)} tokens, and the shared trainer takes {context} in a "
        f"branch and {4 * most_tokens} in all. A run can have its own, with trainer.shared=false",
    )
    is_small = len(message.columns) <= _MOST_COLUMNS and len(message.label) <= _LONGEST_NAME
    require(is_small, f"{where}: it has too many columns, or too long a label")
    made = tuple(_branch(branch, limits.vocabulary, where) for branch in branches)
    count, columns = sum(len(branch.targets) for branch in made), {}
    for name, column in message.columns.items():
        size = len(column.values)
        require(size == count, f"{where}: {name:.80} has {size} values for {count} targets")
        columns[name] = array("f", column.values)
        require(np.isfinite(columns[name]).all(), f"{where}: {name:.80} is not finite")
    each, rest = divmod(len(message.top_token_ids), count)
    require(
        not rest and each <= _MOST_TOP_TOKENS and len(message.top_logprobs) == each * count,
        f"{where}: top_token_ids and top_logprobs need as many for each target",
    )
    require(_are_ids(message.top_token_ids, limits.vocabulary), f"{where}: a top token is no id")
    require(
        len(message.routing_hashes) in (0, count), f"{where}: routing_hashes has another length"
    )
    return Sample(
        made,
        weights=columns.pop("weights", None),
        advantages=columns.pop("advantages", None),
        sampler_log_probs=columns.pop("sampler_log_probs", None),
        extra=columns,
        top_token_ids=np.reshape(message.top_token_ids, (count, each)).tolist() if each else None,
        top_log_probs=np.reshape(message.top_logprobs, (count, each)).tolist() if each else None,
        routing_hashes=list(message.routing_hashes) or None,
        label=message.label,
    )


def _branch(message: pb.SampleBranch, vocabulary: int, where: str) -> Branch:
    require(
        message.prompt and 0 < len(message.targets) <= len(message.tokens),
        f"{where}: a branch needs a prompt and a target",
    )
    require(len(message.labels) in (0, len(message.targets)), f"{where}: give each target a label")
    prompt, tokens, targets, labels = (
        tuple(ids) for ids in (message.prompt, message.tokens, message.targets, message.labels)
    )
    require(
        _are_ids(prompt + tokens + labels, vocabulary),
        f"{where}: token ids must be from 0 to {vocabulary - 1}",
    )
    require(
        all(a < b for a, b in pairwise((-1, *targets, len(tokens)))),
        f"{where}: targets must be rising indices of tokens",
    )
    require(len(message.constraints) <= len(tokens), f"{where}: it has too many constraints")
    constraints = tuple(Constraint(s.grammar, s.start, s.end) for s in message.constraints)
    for grammar, start, end in constraints:
        is_sound = 0 <= start < end <= len(tokens) and len(grammar) <= MAX_GRAMMAR_BYTES
        require(is_sound, f"{where}: a constraint is too large, or lies outside the tokens")
    return Branch(prompt, tokens, targets, constraints, labels)


def _are_ids(ids: Sequence[int], vocabulary: int) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < vocabulary)

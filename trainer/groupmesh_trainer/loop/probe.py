"""A probe holds a few of the trainer's logprobs, by which an engine checks its weights."""

from collections.abc import Sequence

from groupmesh.formats.policies import PROBE_TOLERANCE
from groupmesh.v1.types_pb2 import Probe
from groupmesh.vision.patches import Token
from groupmesh_trainer.data.sample import Branch, Sample
from groupmesh_trainer.loop.verbs import Verbs

_POSITIONS = 8
_TOKENS = 96
_QUANTIZED_TOLERANCE = 1.0


def make_probe(trainer: Verbs, samples: Sequence[Sample]) -> Probe:
    """Probes the sample that moved the weights most, where the model is least sure."""
    branch = Branch((1,), tuple(range(2, 2 + _POSITIONS)), ())
    if samples:
        branch = max(samples, key=lambda s: max(map(abs, s.advantages or [0.0]))).branches[0]
    prompt = _text(branch.prompt)[-_TOKENS * 2 // 3 :]
    tokens = _text(branch.tokens)[: _TOKENS // 3]
    sample = Sample((Branch(prompt, tokens, tuple(range(len(tokens)))),))
    (likeliest,) = trainer.forward([sample], greedy=True)
    positions = sorted(range(len(tokens)), key=likeliest.__getitem__)[:_POSITIONS]
    # A server that somebody else started may round more coarsely than we do.
    config, own = trainer.config, trainer.dtype
    rounding = PROBE_TOLERANCE[config.dtype if config.engine.urls else own]
    return Probe(
        token_ids=prompt + tokens,
        lengths=[len(prompt) + position for position in positions],
        logprobs=[likeliest[position] for position in positions],
        tolerance=_QUANTIZED_TOLERANCE if config.trainer.quantization else rounding,
    )


def _text(tokens: Sequence[Token]) -> tuple[int, ...]:
    return tuple(token for token in tokens if isinstance(token, int))

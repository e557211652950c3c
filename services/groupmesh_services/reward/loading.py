"""Loads the scorer for a term of the config."""

import importlib
import threading

from groupmesh.config import rewards
from groupmesh_services.reward.functions.calling import load_function
from groupmesh_services.reward.scorers import text
from groupmesh_services.reward.scorers.code import code
from groupmesh_services.reward.scorers.gym import reasoning_gym
from groupmesh_services.reward.scorers.maths import score_math
from groupmesh_services.reward.scorers.scorer import RunFacts, Scorer

_SYMBOLIC = "groupmesh_services.reward.scorers.symbolic"


def load_scorer(term: rewards.RewardTerm, timeout: float, run: RunFacts) -> Scorer:
    match term.name:
        case "math":
            # Neither the start nor the first symbolic answer should wait for this.
            threading.Thread(target=importlib.import_module, args=[_SYMBOLIC]).start()
            return Scorer.of(score_math)
        case "exact_match":
            return text.exact_match(rewards.ExactMatchOptions(**term.options))
        case "regex":
            return text.regex(rewards.RegexOptions(**term.options))
        case "format":
            return text.well_formed(rewards.FormatOptions(**term.options))
        case "code":
            return code(rewards.CodeOptions(**term.options))
        case "reasoning_gym":
            return reasoning_gym(rewards.ReasoningGymOptions(**term.options))
        case "model":
            from groupmesh_services.reward.scorers.classifier import Classifier

            return Scorer(Classifier(rewards.ModelOptions(**term.options)), batched=True)
    return load_function(term, timeout, run)

"""The built-in engine without its thread."""

import torch

from groupmesh.config.engine import EngineSettings
from groupmesh.models.grammars import Grammars
from groupmesh.models.loading import load_model
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.scheduler import Scheduler
from groupmesh_trainer.data.sample import Branch, Constraint, Sample
from tests.support.gradients import CPU


class Driver:
    """Steps an engine's scheduler from the test's own thread."""

    def __init__(self, folder, dtype=torch.float32, family=None, device=CPU, **settings):
        model = load_model(folder, dtype, CPU, multimodal=bool(family))
        self.scheduler = Scheduler(model, EngineSettings(**settings), family, device)
        self.jobs, self.grammars = [], Grammars.of(folder)

    def submit(self, prompt, tokens, seed=0, temperature=1.0, top_p=1.0, **fields):
        sampling = pb.Sampling(temperature=temperature, top_p=top_p, max_tokens=tokens)
        sampling.top_k, sampling.top_logprobs = (
            fields.pop("top_k", 0),
            fields.pop("top_logprobs", 0),
        )
        request = GenerateRequest(token_ids=prompt, sampling=sampling, seed=seed, **fields)
        results = []
        matcher = self.grammars.matcher(request.grammar) if request.grammar else None
        self.jobs.append(Job(request, results.append, matcher))
        self.scheduler.submit(self.jobs[-1])
        return results

    def advance(self, steps=None):
        while steps != 0 and not all(job.done for job in self.jobs):
            self.scheduler.advance()
            steps = steps and steps - 1

    def sample(self, *arguments, **options):
        results = self.submit(*arguments, **options)
        self.advance()
        return results[0]


def gap(learner, prompt, result, grammar=None):
    """The furthest that a sample's logprobs are from the trainer's."""
    count = len(result.token_ids)
    constraints = (Constraint(grammar, 0, count),) if grammar else ()
    branch = Branch(tuple(prompt), tuple(result.token_ids), tuple(range(count)), constraints)
    ours = torch.tensor(learner.forward([Sample((branch,))])[0])
    return (ours - torch.tensor(result.logprobs)).abs().max()

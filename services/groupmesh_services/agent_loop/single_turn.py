"""The agent that answers once."""

from dataclasses import dataclass

from groupmesh import rpc
from groupmesh.data.rows import chat_messages
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion, Prompt, Sampling, Trajectory


@dataclass(frozen=True)
class Task:
    """What the episodes of one group have in common."""

    prompt: Prompt
    sampling: Sampling
    policy: PolicyVersion
    session: str
    traceparent: str


@dataclass(frozen=True)
class SingleTurn:
    chat: ChatFormat
    prompt_length: int
    gateway: GenerationServiceStub

    async def run(self, task: Task, seed: int) -> Trajectory:
        context = self.chat.encode(chat_messages(task.prompt))
        if len(context) > self.prompt_length:
            raise UserError(
                f"prompt {task.prompt.id} has {len(context)} tokens, "
                f"and rollout.prompt_length is {self.prompt_length}"
            )
        request = GenerateRequest(
            token_ids=context,
            sampling=task.sampling,
            policy=task.policy,
            stop_token_ids=self.chat.stop_ids,
            seed=seed,
            session=task.session,
        )
        metadata = rpc.trace_metadata(task.traceparent)
        chunks = await rpc.collect(self.gateway.Generate, request, metadata=metadata)

        trajectory = Trajectory(stop_reason=chunks[-1].finish_reason)
        segments = trajectory.sequences.add().segments
        segments.add(token_ids=context)
        answer = segments.add()
        for chunk in chunks:
            answer.token_ids.extend(chunk.token_ids)
            answer.sampled.logprobs.extend(chunk.logprobs)
        answer.sampled.policy.CopyFrom(chunks[-1].policy)
        answer.sampled.finish_reason = chunks[-1].finish_reason
        trajectory.response = self.chat.decode(answer.token_ids)
        return trajectory

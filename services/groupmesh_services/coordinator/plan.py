"""What a run samples in each slot, and where a submitted group goes next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from groupmesh.config import Config
from groupmesh.data.rows import to_prompt
from groupmesh.data.schedule import Schedule
from groupmesh.data.slots import Progress
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.protocol.seeds import derive_seed
from groupmesh.protocol.trajectories import sampled_tokens, scored
from groupmesh.runs.directory import RunDirectory
from groupmesh.server.statuses import require
from groupmesh.v1.types_pb2 import Group, Sampling, Segment, Trajectory
from groupmesh.v1.work_pb2 import STAGE_SAMPLE, Lease
from groupmesh.vision.patches import places_of
from groupmesh_services.coordinator.spill import Spill
from groupmesh_services.coordinator.store import MAX_OPEN_SLOTS, Destination

# With one prompt in twenty short enough, two slots in a million would pass this.
MAX_SKIPS = 256


@dataclass(frozen=True)
class RunPlan:
    config: Config
    config_json: str
    rows: IndexedSnapshot
    schedule: Schedule
    #: How often a resume has changed the config.
    revision: int
    spill: Spill

    @classmethod
    def load(cls, directory: RunDirectory) -> "RunPlan":
        run = directory.read()
        rows = IndexedSnapshot(directory.train_rows)
        schedule = Schedule(rows, run.dataset_digest, run.config.seed, run.first_slot, run.carried)
        spill, text = Spill(directory.root.resolve(), run.config), run.config.model_dump_json()
        return cls(run.config, text, rows, schedule, len(run.changes), spill)

    def slots_through(self, step: int) -> int:
        return min(step, self.config.trainer.steps) * self.config.rollout.prompts_per_step

    def progress(self, step: int, passed_over: Sequence[int]) -> Progress:
        """Checks what a trainer says of its progress."""
        require(len(passed_over) <= 2 * MAX_OPEN_SLOTS, "too many slots are passed over")
        progress = Progress(self.config, step, slots := list(passed_over))
        is_sound = slots == sorted(set(slots)) and all(
            0 <= s < progress.frontier for s in slots[:1] + slots[-1:]
        )
        require(is_sound, "passed_over must rise, and be below a trained slot")
        return progress

    def group_for(self, lease: Lease, stored: Group) -> Group:
        """Builds the group that a worker is handed."""
        if lease.stage != STAGE_SAMPLE:
            return stored
        rollout, seed = self.config.rollout, self.config.seed
        slot, draw = lease.slot, len(stored.discarded)
        position = stored.row if stored.HasField("row") else self.schedule.position(slot, draw)
        size = self.config.episodes_per_group
        return Group(
            slot=slot,
            prompt=to_prompt(self.rows[position]),
            sampling=Sampling(
                temperature=rollout.temperature,
                top_p=rollout.top_p,
                top_k=rollout.top_k,
                top_logprobs=self._top_logprobs,
                max_tokens=rollout.response_length,
            ),
            seeds=[derive_seed("episode", seed, slot, draw, i) for i in range(size)],
            discarded=stored.discarded,
        )

    def route(self, lease: Lease, group: Group) -> tuple[Destination, Group]:
        """Refuses a group that would break the trainer."""
        size = self.config.episodes_per_group
        require(group.slot == lease.slot, f"the lease is for slot {lease.slot}")
        if group.overlong:
            may_skip = lease.stage == STAGE_SAMPLE and self.config.data.overlong == "skip"
            require(may_skip, "only sampling under `data.overlong: skip` may set `overlong`")
            return _skipped(group)
        require(len(group.trajectories) == size, f"a group needs {size} trajectories")
        for trajectory in group.trajectories:
            self._check(trajectory)
        if not self.config.uses_reward:
            return "scored", group
        if lease.stage == STAGE_SAMPLE:
            return "score", group
        for reward in (trajectory.reward for trajectory in group.trajectories):
            has_value = reward.HasField("value") and math.isfinite(reward.value)
            require(has_value or reward.error, "each reward needs a finite value or an error")
        redraws = sum(not draw.overlong for draw in group.discarded)
        may_redraw = redraws < self.config.algorithm.max_redraws
        if may_redraw and len({trajectory.reward.value for trajectory in scored(group)}) == 1:
            redraw = Group(discarded=group.discarded)
            cost = sum(map(sampled_tokens, group.trajectories))
            redraw.discarded.add(prompt_id=group.prompt.id, sampled_tokens=cost)
            return "sample", redraw
        return "scored", group

    def _check(self, trajectory: Trajectory) -> None:
        """Checks a group in one pass, since each step into a message costs more than the checks."""
        has_tokens = False
        for sequence in trajectory.sequences:
            segments = sequence.segments[:]
            require(
                segments and segments[0].token_ids and not segments[0].HasField("sampled"),
                "a sequence starts with context",
            )
            for segment in segments:
                if segment.HasField("sampled"):
                    has_tokens = self._check_sampled(segment) > 0 or has_tokens
                    if number := segment.sampled.grammar:
                        require(0 < number <= len(trajectory.grammars), "a grammar is missing")
                elif segment.media:
                    try:
                        places_of(segment.token_ids, segment.media)
                    except ValueError as error:
                        require(False, str(error))
        require(
            has_tokens or trajectory.reward.error, "a trajectory needs a sampled token or an error"
        )

    def _check_sampled(self, segment: Segment) -> int:
        """Requires what the run's method needs of each token, and returns how many there are."""
        count, sampled = len(segment.token_ids), segment.sampled
        require(not segment.media, "only context holds media")
        if self.config.algorithm.is_supervised:
            require(sampled.given, "a supervised run takes only its rows' targets")
            return count
        require(_are_finite(sampled.logprobs, count), "each sampled token needs a finite logprob")
        if self.config.teacher:
            require(_are_finite(sampled.teacher_logprobs, count), "teacher_logprobs are missing")
        if listed := count * self._top_logprobs:
            is_whole = len(sampled.top_token_ids) == listed
            require(
                is_whole and _are_finite(sampled.top_logprobs, listed), "top_logprobs are missing"
            )
        return count

    @property
    def _top_logprobs(self) -> int:
        centering = self.config.algorithm.score_centering
        return centering.top_logprobs if centering else 0


def _are_finite(values: Sequence[float], count: int) -> bool:
    return len(values) == count and math.isfinite(sum(values))


def _skipped(group: Group) -> tuple[Destination, Group]:
    """Draws another prompt for the slot, or fails the group if none seems to fit."""
    if sum(draw.overlong for draw in group.discarded) >= MAX_SKIPS:
        error = f"{MAX_SKIPS} prompts in a row had more tokens than rollout.prompt_length allows"
        return "scored", Group(slot=group.slot, prompt=group.prompt, error=error)
    redraw = Group(discarded=group.discarded)
    redraw.discarded.add(prompt_id=group.prompt.id, overlong=True)
    return "sample", redraw

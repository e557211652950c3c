"""Random histories of the queue scripts on a real Redis, against a model of what they promise."""

import asyncio
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from redis.asyncio import Redis

from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh.v1.work_pb2 import STAGE_SAMPLE, STAGE_SCORE
from groupmesh_services.coordinator.store import Store
from tests.support.builders import make_config

PROMPTS, AHEAD = 2, 1
STAGES = st.sampled_from([STAGE_SAMPLE, STAGE_SCORE])


def test_no_history_loses_replaces_or_strands_a_slot(redis_server):
    loop, redis, names = (
        asyncio.new_event_loop(),
        Redis.from_url(redis_server.url),
        itertools.count(),
    )
    store, do, config = Store(redis), loop.run_until_complete, make_config()

    class Queues(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.run, self.leases, self.tokens = f"teams/t/runs/r{next(names)}", [], []
            self.step = self.saved = 0
            self.accepted = {STAGE_SAMPLE: {}, STAGE_SCORE: {}}
            do(store.create(self.run, "request", "/", config))
            do(store.claim_run(self.run, "host"))
            self.attach()

        @property
        def window(self):
            return range(self.step * PROMPTS, (self.step + 1 + AHEAD) * PROMPTS)

        def sync(self, token):
            policy = PolicyVersion(step=self.step)
            saved = self.saved * PROMPTS
            return do(store.sync(self.run, token, policy, {}, saved, self.window, {}))

        @rule()
        def attach(self):
            self.tokens.append(str(next(names)))
            self.step, self.holder, self.expired = self.saved, {}, set()
            assert do(store.attach(self.run, self.tokens[-1])) and self.sync(self.tokens[-1])
            assert not any(map(self.sync, self.tokens[:-1]))

        @rule(stage=STAGES, limit=st.integers(1, 4), expires=st.booleans())
        def claim(self, stage, limit, expires):
            due = self.window if stage == STAGE_SAMPLE else self.accepted[STAGE_SAMPLE]
            free = (s for s in due if s not in self.holder or s in self.expired)
            expected = sorted(s for s in free if s not in self.accepted[stage])[:limit]
            claims = do(store.claim(self.run, stage, limit, 0 if expires else 3600))
            assert [claim.lease.slot for claim in claims] == expected
            for claim in claims:
                slot = claim.lease.slot
                assert claim.stored.error == self.accepted[STAGE_SAMPLE].get(slot, "")
                self.leases.append(claim.lease)
                self.holder[slot] = claim.lease.token
                (self.expired.add if expires else self.expired.discard)(slot)

        @precondition(lambda self: self.leases)
        @rule(back=st.integers(0, 5), releases=st.sampled_from([False, False, False, True]))
        def submit_or_release(self, back, releases):
            self.end(self.leases[-1 - back % len(self.leases)], releases)

        def end(self, lease, releases=False):
            is_current, accepted = (
                self.holder.get(lease.slot) == lease.token,
                self.accepted[lease.stage],
            )
            if releases:
                do(store.release(lease, failed=False))
            else:
                onward = "score" if lease.stage == STAGE_SAMPLE else "scored"
                is_repeat = accepted.get(lease.slot) == lease.token
                submission = lease, onward, Group(error=lease.token).SerializeToString()
                assert do(store.submit(self.run, [submission])) == [is_current or is_repeat]
            if is_current:
                del self.holder[lease.slot]
                accepted.update({} if releases else {lease.slot: lease.token})

        @rule(stage=STAGES)
        def work(self, stage):
            self.claim(stage, 2, expires=False)
            for lease in self.leases[-2:]:
                self.end(lease)

        @precondition(
            lambda self: all(s in self.accepted[STAGE_SCORE] for s in self.window[:PROMPTS])
        )
        @rule(saves=st.booleans())
        def train(self, saves):
            self.step += 1
            self.saved = self.step if saves else self.saved
            for stage, slots in self.accepted.items():
                self.accepted[stage] = {s: t for s, t in slots.items() if s >= self.saved * PROMPTS}
            assert self.sync(self.tokens[-1])

        @invariant()
        def what_was_accepted_is_what_is_read(self):
            for slot in range(self.window.stop):
                token = self.accepted[STAGE_SCORE].get(slot)
                found = do(store.read(self.run, range(slot, slot + 1)))
                assert found == ([Group(error=token).SerializeToString()] if token else [])

    try:
        run_state_machine_as_test(
            Queues,
            settings=settings(
                derandomize=True, deadline=None, max_examples=25, stateful_step_count=60
            ),
        )
    finally:
        do(redis.aclose())
        loop.close()

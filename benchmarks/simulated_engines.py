"""A batch of episodes on simulated engines with prefix caches, under any routing policy.

The costs are round figures for a 7B model on one current GPU. Nothing is evicted from a cache,
an engine stops decoding while it prefills, and the gateway takes no time.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field
from typing import Any, Protocol

STEP_SECONDS = 8e-3
STEP_SECONDS_PER_REQUEST = 5e-5
STEP_SECONDS_PER_CONTEXT_TOKEN = 2e-8
PREFILL_SECONDS_PER_TOKEN = 4e-5
TOOL_SECONDS, TOOL_TOKENS = 1.0, 100
GROUPS_PER_ENGINE, GROUP_SIZE = 16, 8
MEDIAN_ANSWER, SIGMA, LONGEST_ANSWER = 300, 1.0, 4096


@dataclass(frozen=True)
class Workload:
    engines: int
    prompt: int
    turns: int
    has_slow: bool


@dataclass(eq=False)
class Session:
    number: int
    group: int
    answers: list[int]
    context: int
    # Tokens of its context that each engine has.
    cached: dict[int, int] = field(default_factory=dict)
    ticket: Any = None


class Policy(Protocol):
    def place(self, session: Session, now: float) -> int: ...

    def release(self, session: Session, tokens: int, now: float) -> None: ...


class _Engine:
    """All running requests gain tokens together, so one clock counts for them all."""

    def __init__(self, slowness: float) -> None:
        self.slowness, self.groups = slowness, set()
        self.running: list[tuple[float, int, Session]] = []
        self.clock = self.time = self.context = 0.0
        self.version = 0

    def step_seconds(self) -> float:
        batch = STEP_SECONDS_PER_REQUEST * len(self.running)
        return self.slowness * (
            STEP_SECONDS + batch + STEP_SECONDS_PER_CONTEXT_TOKEN * self.context
        )

    def catch_up(self, now: float) -> None:
        if now > self.time:
            self.clock += (now - self.time) / self.step_seconds()
            self.time = now


def simulate(workload: Workload, policy: Policy, seed: int) -> tuple[float, float]:
    """Seconds until the last episode ends, and the share of context tokens that were cached."""
    chance, order = random.Random(seed), itertools.count()
    slow = [workload.has_slow and n % 8 == 7 for n in range(workload.engines)]
    engines = [_Engine(2.0 if is_slow else 1.0) for is_slow in slow]
    events: list[tuple[float, int, Any, int]] = []
    for number in range(workload.engines * GROUPS_PER_ENGINE * GROUP_SIZE):
        lengths = (MEDIAN_ANSWER * chance.lognormvariate(0, SIGMA) for _ in range(workload.turns))
        answers = [min(max(round(length), 1), LONGEST_ANSWER) for length in lengths]
        events.append(
            (0.0, next(order), Session(number, number // GROUP_SIZE, answers, workload.prompt), 0)
        )
    now = asked = found = 0.0
    while events:
        at, _, subject, version = heapq.heappop(events)
        if isinstance(subject, Session):
            now, index = at, policy.place(subject, at)
            engine = engines[index]
            engine.catch_up(now)
            cached = subject.cached.get(index, workload.prompt * (subject.group in engine.groups))
            asked, found = asked + subject.context, found + cached
            engine.groups.add(subject.group)
            engine.time += engine.slowness * PREFILL_SECONDS_PER_TOKEN * (subject.context - cached)
            tokens = subject.answers[-1]
            subject.cached[index] = subject.context + tokens
            engine.context += subject.context + tokens / 2
            heapq.heappush(engine.running, (engine.clock + tokens, next(order), subject))
        elif version == subject.version:
            now, engine = at, subject
            engine.catch_up(now)
            session = heapq.heappop(engine.running)[2]
            tokens = session.answers.pop()
            engine.context -= session.context + tokens / 2
            session.context += tokens + TOOL_TOKENS
            policy.release(session, tokens, now)
            if session.answers:
                heapq.heappush(events, (now + TOOL_SECONDS, next(order), session, 0))
        else:
            continue
        engine.version += 1
        if engine.running:
            left = max(engine.running[0][0] - engine.clock, 0) * engine.step_seconds()
            heapq.heappush(events, (engine.time + left, next(order), engine, engine.version))
    return now, found / asked

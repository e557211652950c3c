import random
from collections import Counter

import pytest

from groupmesh.server.fair_queue import FairQueue
from groupmesh.v1.engines_pb2 import EngineStatus
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh_services.gateway.breaker import Breaker
from groupmesh_services.gateway.router import Router


class Routing:
    def __init__(self, addresses="ab", **options):
        self.router, self.open = Router(**options), []
        self.engine = {address: self.router.add(address) for address in addresses}
        for engine in self.engine.values():
            engine.available = True

    def place(self, policy="", now=0, **fields):
        self.open.append(self.router.place(GenerateRequest(**fields), policy, now))
        return self.open[-1] and self.open[-1].engine.address

    def release_all(self):
        while self.open:
            self.router.release(self.open.pop())


def test_a_session_stays_until_its_engine_is_past_the_margin():
    routing = Routing()
    assert [routing.place(session=s) for s in "st"] == ["a", "b"]
    routing.release_all()
    routing.engine["a"].in_flight = 2
    assert routing.place(session="s") == "a"
    assert routing.place(session="s") == "b"


def test_interleaved_groups_start_together_and_their_later_turns_do_not_scatter():
    routing = Routing("abcd")
    for _turn in range(2):
        placed = [
            routing.place(group=g, group_size=8, session=f"{g}{n}") for n in range(8) for g in "xy"
        ]
        assert placed == ["a", "b"] * 8
        routing.release_all()
    assert not any(engine.load for engine in routing.engine.values())


def test_room_is_kept_for_siblings_but_not_for_ever():
    routing = Routing()
    assert [routing.place(group="x", group_size=8), *(routing.place() for _ in range(5))] == list(
        "abbbbb"
    )
    assert routing.place(now=5) == "a"


def test_the_least_recently_used_session_is_forgotten_and_a_hint_needs_no_memory():
    routing = Routing(max_sessions=2)
    for session in ("old", "idle", "old", "new"):
        routing.place(session=session, engine=routing.engine["b"].name)
        routing.release_all()
    assert [routing.place(session="old"), routing.place(session="idle")] == ["b", "a"]
    assert Routing().place(session="s", engine=routing.engine["b"].name) == "b"


@pytest.mark.parametrize(
    "status", [{"waiting": 9}, {"cache_use": 0.99}, {"requests": 3}, {"model": "other"}]
)
def test_pressure_or_another_model_turns_requests_away(status):
    routing = Routing()
    routing.engine["a"].observe(EngineStatus(**status))
    assert routing.place(model="m") == "b"


def test_an_engine_that_holds_the_adapter_is_preferred_up_to_a_point():
    routing = Routing()
    routing.engine["b"].observe(EngineStatus(policies=["file:///v1"]))
    assert "".join(routing.place("file:///v1") for _ in range(6)) == "bbbbab"


@pytest.mark.parametrize("seed", range(5))
def test_counts_return_to_zero_whatever_comes_and_goes(seed):
    chance, routing = random.Random(seed), Routing("abc", max_sessions=5)
    for now in range(600):
        engine = chance.choice(list(routing.engine.values()))
        engine.available = chance.random() < 0.8
        fields = {"session": chance.choice("stuvwxyz"), "group": chance.choice("ghijklmn")}
        if routing.place(now=now / 10, group_size=4, **fields) is None:
            routing.open.pop()
        else:
            assert routing.open[-1].engine.available
        if routing.open and chance.random() < 0.8:
            routing.router.release(routing.open.pop(chance.randrange(len(routing.open))))
    routing.release_all()
    routing.place(now=1000, model="", session="", group="")
    assert sum(engine.load for engine in routing.engine.values()) == bool(routing.open[0])


def test_a_breaker_opens_on_failures_in_a_row_and_for_longer_each_time():
    breaker = Breaker()
    for outcome in "ffsff":
        breaker.failed(0) if outcome == "f" else breaker.succeeded()
    assert not breaker.is_open(0)
    breaker.failed(0)
    assert breaker.is_open(1.9) and not breaker.is_open(2)
    breaker.failed(2)
    assert breaker.is_open(5.9) and not breaker.is_open(6)


def test_teams_get_tokens_by_weight_whatever_they_ask_for_and_idleness_is_not_saved_up():
    queue, got = FairQueue({"heavy": 2}), Counter()

    def serve(sizes, count):
        for team, size in sizes.items():
            for _ in range(count):
                queue.push(team, size)
        for _ in range(count):
            team, size = queue.pop()
            queue.charge(team, size)
            got[team] += size

    serve({"flood": 1000}, 500)
    got.clear()
    serve({"flood": 1000, "small": 100, "heavy": 300}, 5000)
    assert got["small"] == pytest.approx(got["flood"], rel=0.03)
    assert got["heavy"] == pytest.approx(2 * got["flood"], rel=0.03)

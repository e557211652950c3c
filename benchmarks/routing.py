"""Batch completion time under our router and under verl's two policies, on simulated engines."""

import argparse
import itertools
import sys
from statistics import fmean
from types import SimpleNamespace

from benchmarks.simulated_engines import GROUP_SIZE, Session, Workload, simulate
from groupmesh_services.gateway.router import Router

WORST_LOSS = 0.03
# By engines and turns. One long answer decides a batch, so small batches need many.
SEEDS = {(8, 1): 200, (8, 8): 30, (256, 1): 4, (256, 8): 1}


class RoundRobin:
    def __init__(self, engines: int) -> None:
        self._engines = engines

    def place(self, session: Session, now: float) -> int:
        return session.number % self._engines

    def release(self, session: Session, tokens: int, now: float) -> None:
        pass


class LeastInFlight:
    def __init__(self, engines: int) -> None:
        self._in_flight = [0] * engines

    def place(self, session: Session, now: float) -> int:
        if session.ticket is None:
            session.ticket = self._in_flight.index(min(self._in_flight))
        self._in_flight[session.ticket] += 1
        return session.ticket

    def release(self, session: Session, tokens: int, now: float) -> None:
        self._in_flight[session.ticket] -= 1


class Ours:
    def __init__(self, engines: int) -> None:
        self._router = Router()
        for index in range(engines):
            self._router.add(str(index)).available = True

    def place(self, session: Session, now: float) -> int:
        request = SimpleNamespace(
            session=f"s{session.number}",
            group=f"g{session.group}",
            group_size=GROUP_SIZE,
            engine="",
            model="",
        )
        session.ticket = self._router.place(request, "", now)
        return int(session.ticket.engine.address)

    def release(self, session: Session, tokens: int, now: float) -> None:
        self._router.release(session.ticket)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", choices=(8, 256), default=(8, 256))
    ratios = []
    print("engines prompt turns slow | round robin | least in flight | ours | against the better")
    for shape in itertools.product(parser.parse_args().engines, (200, 4000), (1, 8), (False, True)):
        workload, results = Workload(*shape), []
        for policy in (RoundRobin, LeastInFlight, Ours):
            seeds = range(SEEDS[workload.engines, workload.turns])
            runs = [simulate(workload, policy(workload.engines), seed) for seed in seeds]
            results.append([fmean(column) for column in zip(*runs, strict=True)])
        ratios.append(results[2][0] / min(results[0][0], results[1][0]))
        cells = (f"{seconds:6.1f} s {hits:4.0%}" for seconds, hits in results)
        print(
            "{:7} {:6} {:5} {!s:5}".format(*shape),
            *cells,
            f"{ratios[-1] - 1:+.1%}",
            sep=" | ",
            flush=True,
        )
    print(
        f"mean {fmean(ratios) - 1:+.1%} (aim: -10%), "
        f"worst {max(ratios) - 1:+.1%} (limit: +{WORST_LOSS:.0%})"
    )
    sys.exit(max(ratios) > 1 + WORST_LOSS)


if __name__ == "__main__":
    main()

"""A real `groupmesh train` with a tiny model, and the things that can be done to it."""

import re
import shutil
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from datetime import datetime

import psutil

from tests.support.commands import Project, alive, wait_for

DEADLINE = 4
MODULES = {
    **{
        role: f"groupmesh_services.{role}"
        for role in ("coordinator", "gateway", "engine", "agent_loop", "reward")
    },
    "host": "groupmesh_trainer",
    "torchrun": "groupmesh_trainer.elastic.torchrun",
    "rank": "groupmesh_trainer.rank",
}
ROLES = ("redis", *MODULES)
MODULES["shared_trainer"] = "groupmesh_trainer.shared"
# It takes a while, so that a fault finds leases that are held. A few are passed over.
AGENT = """
import asyncio, random
from groupmesh.agents import AgentLoop, register

@register("leisurely")
class Leisurely(AgentLoop):
    async def run(self, episode):
        await episode.chat()
        await asyncio.sleep(0.25 if random.random() < 0.95 else 0.75)
"""
_ACCEPTED = re.compile(r"^(\S+ \S+) DEBUG \S+ slot (\d+) of \S+ is accepted$", re.MULTILINE)


def leisurely_project(folder, model, **method):
    project = Project(
        folder,
        model,
        rollout={"agents": "agent.py", "agent": "leisurely", "workers": 2, "group_size": 2},
        rollout__response_length=6,
        rollout__max_staleness=1,
        trainer__checkpoint_every=3,
        recovery={"deadline": DEADLINE, "restarts": 1000},
        **method,
    )
    (folder / "agent.py").write_text(AGENT)
    return project


def assert_nothing_was_lost(ledger):
    failed = [line for line in ledger if line["status"] == "failed"]
    assert not failed, f"an outage spent a slot's attempts: {failed[0]}"


def assert_no_group_was_replaced(logs, fewest, wipes=()):
    accepted = defaultdict(list)
    for log in logs:
        for when, slot in _ACCEPTED.findall(log.read_text()):
            accepted[slot].append(datetime.fromisoformat(when).timestamp())
    assert len(accepted) > fewest
    for slot, times in accepted.items():
        # A worker that was paused may write its line late.
        excused = sum(min(times) - 2 * DEADLINE < wipe < max(times) for wipe in wipes)
        assert len(times) <= 1 + excused, f"an accepted group was replaced, in slot {slot}"


class Processes:
    """What can be done to the children of `_train`."""

    def wait_for_progress(self, reached):
        """Past all that could have been sampled already."""
        wait_for(lambda: self.step > reached + 2)

    def pick(self, role):
        found = []

        def look():
            for process in psutil.Process(self._train.pid).children(recursive=True):
                with suppress(psutil.Error):
                    is_redis = process.name().endswith("-server")
                    words = process.cmdline()
                    marks = {
                        "redis": is_redis,
                        "teacher": any(word.endswith("/teacher.json") for word in words),
                    }
                    if marks.get(role, words[2:4] == ["-m", MODULES.get(role)]):
                        found.append(process)
            return found

        wait_for(look)
        return self._chance.choice(found)

    def kill(self, role):
        self.pick(role).kill()

    def freeze(self, role):
        """Until it has been replaced."""
        (process := self.pick(role)).suspend()
        wait_for(lambda: not alive(process))

    def pause(self, role):
        """Long enough to lose its leases, and then it comes back."""
        (process := self.pick(role)).suspend()
        time.sleep(0.85 * DEADLINE)
        with suppress(psutil.NoSuchProcess):
            process.resume()


class Victim(Processes):
    def __init__(self, folder, model, chance, **method):
        self.project = leisurely_project(folder, model, engine__replicas=2, **method)
        self._chance, self._wipes, self._rivals = chance, [], []
        self._start()

    def _start(self):
        self._train = self.project.start("trainer.steps=1000000")

    def close(self):
        for process in (self._train, *self._rivals):
            process.kill()
            process.wait()

    @property
    def step(self):
        assert self._train.poll() is None, self.project.stderr
        with suppress(FileNotFoundError):
            return (self.project.run / "metrics.jsonl").read_text().count("\n")
        return 0

    def wipe(self, role):
        (process := self.pick(role)).suspend()
        self._wipes.append(time.time())
        shutil.rmtree(self.project.run / "redis/appendonlydir")
        process.kill()

    def rival(self, role):
        """A second rank 0 attaches. Each fences the other in turn, and only ours starts again."""
        rank, services = self.pick(role), self.pick("host").cmdline()[4:8]
        run = "--run=teams/local/runs/main", f"--directory={self.project.run}"
        command = [*rank.cmdline(), *services, *run, f"--heartbeats={self.project.folder}"]
        place = dict.fromkeys(("RANK", "LOCAL_RANK", "MASTER_PORT"), "0")
        place |= {"WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "rival", "MASTER_ADDR": "rival"}
        with (self.project.folder / "rival.log").open("ab") as log:
            self._rivals.append(subprocess.Popen(command, env=rank.environ() | place, stderr=log))
        assert self._rivals[-1].wait(120) == 75

    def kill_while_saving(self, role):
        rank, checkpoints = self.pick(role), self.project.run / "checkpoints"
        known = set(checkpoints.glob("*-*"))
        while True:
            if new := set(checkpoints.glob("*-*")) - known:
                rank.suspend()
                if not all((folder / "manifest.json").exists() for folder in new):
                    return rank.kill()
                known |= new
                rank.resume()
            time.sleep(0.001)

    def kill_everything(self, role):
        everything = psutil.Process(self._train.pid).children(recursive=True)
        self._train.kill()
        self._train.wait()
        wait_for(lambda: not any(map(alive, everything)))
        self._start()

    def finish(self, resume):
        """Ends the run, and checks the promise."""
        self._train.send_signal(signal.SIGINT)
        assert self._train.wait(120) == 130, self.project.stderr
        steps = len(self.project.lines("metrics"))
        if resume:
            steps += 2
            self.project.train(f"trainer.steps={steps}")
        self.project.assert_accounted(steps)
        assert_nothing_was_lost(self.project.lines("ledger"))
        is_scored = self.project.lines("metrics")[0]["reward_mean"] is not None
        for stage in ("agent_loop", "reward")[: 1 + is_scored]:
            logs = (self.project.run / "logs").glob(f"{stage}*.log")
            assert_no_group_was_replaced(logs, steps, self._wipes)
        return steps


FAULTS = [
    *((how, role) for how in ("kill", "freeze", "pause") for role in ROLES),
    ("wipe", "redis"),
    ("rival", "rank"),
    ("kill_while_saving", "rank"),
    ("kill_everything", "train"),
]


def run_schedule(folder, model, chance, faults, resume=True, kind=Victim, **method):
    """Each fault with the seconds from its start until training was past it, and the steps."""
    victim, recoveries = kind(folder, model, chance, **method), []
    try:
        victim.wait_for_progress(0)
        for how, role in faults:
            time.sleep(chance.uniform(0, 0.3))
            started = time.monotonic()
            getattr(victim, how)(role)
            victim.wait_for_progress(victim.step)
            recoveries.append((how, role, time.monotonic() - started))
        return recoveries, victim.finish(resume)
    finally:
        victim.close()

"""A taskset for verifiers."""

import verifiers.v1 as vf


class LettersTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace: vf.Trace) -> float:
        return sum("a" <= letter <= "z" for letter in trace.last_reply) / 16


class Letters(vf.Taskset[LettersTask, vf.TasksetConfig]):
    def load(self):
        return [LettersTask(vf.TaskData(prompt=f"Task {n}"), self.config.task) for n in range(8)]


__all__ = ["Letters"]

"""A taskset for verifiers, which rewards a reply for each of its letters."""

import verifiers.v1 as vf

__all__ = ["LetterTaskset"]


class LetterTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def letters(self, trace: vf.Trace) -> float:
        return float(sum(character.isascii() and character.isalpha() for character in trace.last_reply))


class LetterTaskset(vf.Taskset[LetterTask, vf.TasksetConfig]):
    def load(self):
        return [LetterTask(vf.TaskData(prompt=f"Write {count} words."), self.config.task) for count in range(10)]

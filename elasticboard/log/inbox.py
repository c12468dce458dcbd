"""The commands that reach a writer's job."""

from elasticboard.events import Command
from elasticboard.log import CommandReader, Recorder

LONGEST_LIFETIME = 60.0  # seconds; a command that claims more was not made by `Feed.send`


class Inbox:
    """Reads the commands for the job that a recorder writes to."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._readers: dict[str, CommandReader] = {}
        self._seen: set[str] = set()

    def poll(self) -> list[Command]:
        """Returns the new commands, each once.

        One that was copied from another job, or made to last, is left out, unanswered.
        """
        if not (job := self._recorder.job):
            return []
        if job not in self._readers:
            self._readers[job] = self._recorder.log.commands(job)
        found = []
        for command in self._readers[job].poll():
            lasts = command.expires - self._recorder.clock.now()
            if command.job == job and lasts <= LONGEST_LIFETIME and command.id not in self._seen:
                self._seen.add(command.id)
                found.append(command)
        return found

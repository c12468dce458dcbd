"""Starts each of a round's attempts to save, and then keeps or undoes its files."""

import zlib
from dataclasses import dataclass

from msgspec import Struct

from agent_plugin.membership.records import Records
from agent_plugin.membership.session import Roster
from agent_plugin.monitor import NodeMonitor
from agent_plugin.probe.requests import LastSave
from agent_plugin.saving.attempt import Attempt, Result
from agent_plugin.saving.ranks import Ranks
from agent_plugin.saving.voting import Voting
from elasticboard.events import JustInTimeSave, SaveReason
from elasticboard.log import Recorder
from elasticboard.system.stderr import warn

FILES_TIMEOUT = 10.0  # seconds for keeping or undoing a save's files; the mount may be hung
EARLIER_KEY = "save/earlier"


@dataclass
class SaveSettings:
    """What an agent's saves share over all its rounds."""

    timeout: float  # --save-timeout
    last: LastSave | None = None  # the latest that has succeeded


class Occasion(Struct, frozen=True):
    """Why a save is made."""

    reason: SaveReason
    command: str = ""  # its id


@dataclass
class Series:
    """The attempts of one round on this node, of which only one runs at a time."""

    roster: Roster
    voting: Voting
    ranks: Ranks
    monitor: NodeMonitor
    recorder: Recorder
    settings: SaveSettings
    earlier: LastSave | None  # the latest before this round, which its workers may have resumed from
    stuck: bool = False  # a rank of the job has not come back from the save function
    must_undo: bool = False  # every node must have undone a save before any starts workers again
    _held_back: JustInTimeSave | None = None

    def attempt(self, name: str) -> Attempt:
        token = f"{zlib.crc32(f'{self.roster.job}/{self.roster.round}/{name}'.encode()):08x}"
        return Attempt(self.voting, self.ranks, self.monitor, token, self.settings.timeout, self.earlier)

    def tell_earlier(self, records: Records) -> None:
        """Tells the other nodes of the latest save, since one that has just joined knows of none."""
        if own := self.settings.last:
            none = LastSave(round=-1, step=0, files={})
            records.update(EARLIER_KEY, none, lambda told: own if own["round"] > told["round"] else told)

    def learn_earlier(self, records: Records) -> None:
        if told := records.get(EARLIER_KEY, LastSave):
            self.earlier = self.settings.last = told

    def settle(self, result: Result) -> None:
        """Confirms a good save, or undoes a bad one unless that has to wait until the workers are dead."""
        if result.outcome == "saved":
            self.ranks.confirm_files()
            if result.step is not None:
                self.settings.last = LastSave(
                    round=self.roster.round, step=result.step, files=result.vote.files
                )
        elif result.outcome != "skipped":
            self.must_undo, self.stuck = True, result.vote.stuck
            if self.voting.overruled:  # it was silent for so long that there may be newer files
                self.ranks.forget_files()
            elif not self.stuck:
                self.ranks.undo_files()

    def conclude(self, attempt: Attempt, result: Result, occasion: Occasion) -> None:
        """Settles the result, and logs it if no other node does."""
        self.settle(result)
        self._held_back = JustInTimeSave(
            occasion.reason,
            result.outcome,
            result.step,
            result.survivor,
            round(result.vote.duration, 3),
            result.vote.trouble,
            occasion.command,
            attempt.token,
            round=self.roster.round,
        )
        if not self.voting.is_first(f"{attempt.token}/logger"):
            self._held_back = None
        elif not (self.stuck and self.voting.alone):  # else the others would take it as the sign to go on
            self.announce()

    def announce(self) -> None:
        """Logs and prints the latest result, if that is still to be done."""
        event, self._held_back = self._held_back, None
        if event:
            self.recorder.emit(event)
            warn(f"{event.describe()}.")

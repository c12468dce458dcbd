"""Makes a round's last save, between the decision to end the round and the stop of its workers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from agent_plugin.membership import Decision
from agent_plugin.membership.records import STORE_ERRORS
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.saving.attempt import Result
from agent_plugin.saving.series import Occasion, Series
from agent_plugin.saving.votes import Vote
from agent_plugin.saving.voting import LATE
from elasticboard.state import just_in_time_saves
from elasticboard.system.stopwatch import Stopwatch

LOG_POLL = 0.2  # seconds


@dataclass(frozen=True)
class FinalSave:
    """Has all ranks save if they are all there, and otherwise a survivor."""

    series: Series
    reporter: Reporter
    decision: Decision
    node: int  # this one's group rank
    members: Sequence[int]  # those of the nodes that stop their workers together
    occasion: Occasion

    def make(self) -> None:
        series, host = self.series, self.series.roster.store_host
        if self.node not in self.members:
            return
        with series.monitor.expecting_pause():
            if self.decision.alone:
                if self.decision.gone:  # else every node may take itself for the only one
                    self._without_store(self.members)
                return
            try:
                self._with_store()
            except STORE_ERRORS:
                if host not in (None, self.node) and not series.ranks.in_a_call:
                    series.ranks.undo_files()
                    self._without_store([member for member in self.members if member != host])

    def _with_store(self) -> None:
        series = self.series
        series.voting.members = self.members
        attempt, result = series.attempt("together"), None
        if not set(self.members) <= set(self.decision.saving):
            result = Result(
                "skipped", Vote("the workers of some nodes had not called eb.on_save"), is_final=True
            )
        elif len(self.members) == len(series.roster.nodes) and self.decision.reason != "hang":
            result = attempt.together(lambda: "", stops=True)
        if result and result.outcome == "failed" and result.vote.broken and not result.vote.stuck:
            series.conclude(attempt, result, self.occasion)
            result = None
        if not result or (result.outcome == "skipped" and not result.is_final):
            attempt, together = series.attempt("survivor"), result
            result = attempt.by_survivor()
            if together and self.occasion.reason == "stop" and result.outcome == "skipped":
                trouble = f"{together.vote.trouble}; {result.vote.trouble}"
                result = Result("skipped", replace(result.vote, trouble=trouble))
        series.conclude(attempt, result, self.occasion)

    def _without_store(self, members: Sequence[int]) -> None:
        """Lets the first surviving node save when the store is lost. The others wait for it in the log."""
        series, attempt = self.series, self.series.attempt("alone")
        if self.node == members[0]:
            series.voting.alone = True
            series.conclude(attempt, attempt.by_survivor(), self.occasion)
        elif series.ranks.survivor_saves:
            series.voting.due, waited = time.monotonic() + attempt.longest_rescue + LATE, Stopwatch()
            while waited.elapsed < attempt.longest_rescue and not series.voting.abandoned:
                moment = self.reporter.moment()
                if moment and any(save.attempt == attempt.token for save in just_in_time_saves(moment.job)):
                    return
                time.sleep(LOG_POLL)

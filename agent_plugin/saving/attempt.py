"""Carries out one attempt to save: by all ranks at one step, or by one survivor.

All ranks together, in three stages:

1. `hold`: each rank tells its count of steps, and promises not to pass a later boundary for now.
2. `meet`: the step after the highest count is the one. No rank can have passed it, and each waits there.
3. `call`: once all are there, they call the function.

One survivor, in two: each rank halts and makes an `offer`, and the best one is told to `rescue` the state.
"""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from agent_plugin.monitor import NodeMonitor
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.messages import SaveStage
from agent_plugin.probe.requests import LastSave
from agent_plugin.probe.saving.numbering import ASSUMED, UNKNOWN, UNNEEDED, own_checkpoint
from agent_plugin.saving import votes
from agent_plugin.saving.ranks import Ranks
from agent_plugin.saving.votes import Vote
from agent_plugin.saving.voting import LATE, Tally, Voting
from elasticboard.events import SaveOutcome
from elasticboard.events.text import format_duration

ANSWER_PATIENCE = 5.0  # seconds for every probe to tell its count; some ranks stand still meanwhile
OFFER_TIMEOUT = 15.0  # seconds for a survivor to halt, and for a save of the script's own to finish
# Seconds in one collective, after which a rank is not waited for if one can save alone.
BLOCKED_TIMEOUT = 3.0
FAILURE_TIMEOUT = 5.0  # seconds in one collective of the save function, once that has failed on another rank
ORDER_MARGIN = 4 * LATE  # seconds by which an order outlasts its stage, until the next one comes
UNNUMBERED = "the step that the script resumed from is not known; pass it as `eb.on_save(save, step=…)`"


# Gives the vote of a rank that has not answered, or None to wait on. It is told whether the time is up.
_Silence = Callable[[Worker, bool], Vote | None]


@dataclass(frozen=True)
class Result:
    """How an attempt has ended. It is the same on all nodes."""

    outcome: SaveOutcome
    vote: Vote
    step: int | None = None  # the job's, where it is known
    survivor: int | None = None
    is_final: bool = False  # it was skipped for a reason that holds for a survivor too


def result_of_call(before: Vote, vote: Vote, survivor: int | None = None) -> Result:
    """Returns what a call has come to. `before` is the vote that its step was taken from."""
    certainty, start = before.start
    step = None if certainty == UNNEEDED else start + before.count
    # What had looked like pretrained weights was a checkpoint, so the function was given a wrong step.
    if not vote.trouble and certainty == ASSUMED and (own := own_checkpoint(before.files, vote.files)):
        vote, step = replace(vote, trouble=f"{own} is the script's own checkpoint, and {UNNUMBERED}"), None
    if not vote.trouble:
        return Result("saved", vote, step, survivor)
    return Result("timed_out" if vote.overdue else "failed", vote, step, survivor)


def _unanswered(worker: Worker, expired: bool) -> Vote | None:
    return Vote(f"rank {worker.rank} did not answer", broken=True, rank=worker.rank) if expired else None


@dataclass(frozen=True)
class Attempt:
    """This node's part in one attempt. Every member goes through the same stages."""

    voting: Voting
    ranks: Ranks
    monitor: NodeMonitor
    token: str  # names the attempt
    timeout: float  # --save-timeout
    last: LastSave | None

    @property
    def longest_rescue(self) -> float:
        """The most seconds that `by_survivor` can take."""
        return OFFER_TIMEOUT + self.timeout + 2 * LATE

    def _order(self, stage: SaveStage, seconds: float, step: int = 0, only: int | None = None) -> None:
        self.ranks.order(stage, self.token, step, seconds + ORDER_MARGIN, self.last, only)

    def _agree(
        self,
        stage: SaveStage,
        silence: _Silence,
        tally: Tally,
        seconds: float,
        veto: Callable[[], str] | None = None,
        only: Vote | None = None,
    ) -> Vote:
        """Returns the job's answer to an order. `only` is the offer of the one rank that has got it.

        A node votes once its ranks have answered, and no save of theirs is still being written.
        """

        def voter(expired: bool) -> Vote | None:
            rank = only.rank if only else None
            own = self.ranks.votes(stage, self.token, lambda worker: silence(worker, expired), rank)
            given = [vote for vote in own if vote]
            if stage == "call" and any(vote.trouble for vote in given):
                self.voting.raise_flag(f"{self.token}/failed")
            if veto and any(vote.trouble for vote in given):
                return tally(given)
            if len(given) < len(own):
                return None
            total = tally(given)
            # After a fault, a save that needs all ranks cannot finish.
            is_writing = stage != "hold" and self.monitor.saving(collective=stage in ("meet", "call"))
            if not is_writing or total.stuck or (total.trouble and stage != "offer"):
                return total
            trouble = f"a save on the node of rank {given[0].rank} did not finish in time"
            is_ours = stage in ("call", "rescue")
            return Vote(trouble, stuck=is_ours, overdue=is_ours) if expired else None

        return self.voting.agree(
            f"{self.token}/{stage}", voter, tally, seconds, veto, only.node if only else None
        )

    def together(self, veto: Callable[[], str], stops: bool) -> Result:
        """Has all ranks save at one step. Until they call the function, a reason from `veto` ends that.

        `stops` means that the workers are stopped afterwards, so that a survivor could save instead.
        """
        self._order("hold", ANSWER_PATIENCE)
        held = self._agree("hold", _unanswered, votes.of_all, ANSWER_PATIENCE, veto)
        if held.trouble:
            return Result("skipped", held)
        if not held.count:
            return Result("skipped", Vote("the workers had not made a step yet"), is_final=True)

        def not_there(worker: Worker, expired: bool) -> Vote | None:
            if stops and held.survivor_saves and self.monitor.has_waited(worker, BLOCKED_TIMEOUT):
                return Vote(f"rank {worker.rank} is waiting for another rank")
            trouble = f"rank {worker.rank} did not finish a step in {format_duration(self.timeout)}"
            return Vote(trouble) if expired else None

        self._order("meet", self.timeout, held.count + 1)
        met = self._agree("meet", not_there, votes.at_one_step, self.timeout, veto)
        if met.trouble:
            return Result("skipped", met)
        if met.start[0] == UNKNOWN:
            return Result("skipped", Vote(UNNUMBERED), is_final=True)
        self._order("call", self.timeout, met.start[1] + met.count)
        return result_of_call(met, self._agree("call", self._still_calling, votes.of_all, self.timeout))

    def _still_calling(self, worker: Worker, expired: bool) -> Vote | None:
        """Gives up on a rank at the time-out, or when it waits for one on which the function has failed."""
        if self.monitor.has_waited(worker, FAILURE_TIMEOUT) and self.voting.is_raised(f"{self.token}/failed"):
            return Vote(
                f"rank {worker.rank} waited in the save function for a rank that had left it", stuck=True
            )
        return self._overdue(worker, expired)

    def _overdue(self, worker: Worker, expired: bool) -> Vote | None:
        trouble = f"on rank {worker.rank}, the save function outlasted --save-timeout ({self.timeout:g} s)"
        return Vote(trouble, stuck=True, overdue=True) if expired else None

    def by_survivor(self) -> Result:
        """Has the best of the ranks that are left save alone, if any can."""

        def not_offered(worker: Worker, expired: bool) -> Vote | None:
            return _unanswered(worker, expired or worker.silent(self.monitor.clock.now()) > BLOCKED_TIMEOUT)

        self._order("offer", OFFER_TIMEOUT)
        offer = self._agree("offer", not_offered, votes.best_offer, OFFER_TIMEOUT)
        if offer.trouble or offer.start[0] == UNKNOWN:
            return Result("skipped", offer if offer.trouble else Vote(UNNUMBERED))
        self._order("stay", self.timeout)
        self._order("rescue", self.timeout, offer.start[1] + offer.count, only=offer.rank)
        rescued = self._agree("rescue", self._overdue, votes.of_all, self.timeout, only=offer)
        return result_of_call(offer, rescued, offer.rank)

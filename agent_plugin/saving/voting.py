"""Lets a round's nodes vote on each stage of a save, through the rendezvous store."""

import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from agent_plugin.membership import Session
from agent_plugin.saving.votes import Vote
from elasticboard.system.stopwatch import Stopwatch

LATE = 3.0  # seconds beyond a stage's own time, after which the others vote for a silent node

# Returns this node's vote, or None while it has none. It must have one when told that the time is up.
Voter = Callable[[bool], Vote | None]
Tally = Callable[[Sequence[Vote]], Vote]


class Abandoned(Exception):
    """The agent has stopped waiting for this save."""


class Voting:
    """Collects a vote from each node. The last to vote adds them up, and the first result stands."""

    def __init__(self, session: Session, poll: float, dead: Callable[[], Collection[int]]) -> None:
        """Sets the voting up. `dead` returns the group ranks of the nodes that this one knows to be gone."""
        self._session = session
        self._records = session.records.under("save")
        self._poll = poll
        self._dead = dead
        self.members: Sequence[int] = range(len(session.assignment.ids))  # group ranks
        self.alone = False  # there is no store, so this node's own vote is the result
        self.abandoned = False
        self.overruled = False  # at the latest stage, the others have given up on this node
        self.due = 0.0  # when the latest stage ends at the latest, unless the store hangs

    def agree(
        self,
        stage: str,
        voter: Voter,
        tally: Tally,
        seconds: float,
        veto: Callable[[], str] | None = None,
        only: int | None = None,
    ) -> Vote:
        """Returns the result of a stage, which is the same on all nodes. With `only`, just that node votes.

        With `veto`, any trouble ends the stage at once, and so does a reason that it returns.
        """
        self.due, self.overruled = time.monotonic() + seconds + 2 * LATE, False
        if self.alone:
            return self._decide_alone(voter, seconds)
        waited, me = Stopwatch(), self._session.rank
        voters = self.members if only is None else [only]
        own: Vote | None = None
        while not self.abandoned:
            if result := self._records.get(f"{stage}/result", Vote):
                self.overruled = self._records.get(f"{stage}/{me}", Vote) not in (None, own)
                return result
            is_late = waited.elapsed > seconds + LATE
            votes = self._votes_for_absent_nodes(voters, is_late)
            if own is None and me in voters and (vote := voter(waited.elapsed >= seconds)):
                own = votes[me] = replace(vote, node=me)
            if veto and (reason := veto()):
                self._records.propose(f"{stage}/result", Vote(reason, broken=True))
            posted = [self._post(stage, vote, decisive=veto is not None) for vote in votes.values()]
            if is_late or (any(posted) and self._records.add(f"{stage}/votes", 0) >= len(voters)):
                self._conclude(stage, voters, tally)
            if not any(posted):
                time.sleep(self._poll)
        raise Abandoned

    def _decide_alone(self, voter: Voter, seconds: float) -> Vote:
        waited = Stopwatch()
        while not self.abandoned:
            if vote := voter(waited.elapsed >= seconds):
                return vote
            time.sleep(self._poll)
        raise Abandoned

    def _votes_for_absent_nodes(self, voters: Sequence[int], is_late: bool) -> dict[int, Vote]:
        """Returns a vote for each dead node, or for all once it is late. A node's own vote stands."""
        names = self._session.roster.nodes if self._session.roster else self._session.assignment.ids
        absent, how = (voters, "did not answer") if is_late else (set(voters) & set(self._dead()), "was lost")
        return {node: Vote(f"{names[node]} {how}", broken=True, node=node) for node in absent}

    def raise_flag(self, flag: str) -> None:
        self._records.put(flag, True)

    def is_raised(self, flag: str) -> bool:
        """Whether any node has raised this flag."""
        return bool(self._records.get(flag, bool))

    def is_first(self, claim: str) -> bool:
        """Claims a task that only one node should do, and returns whether this node has got it."""
        return self.alone or self._records.propose(claim, self._session.rank + 1) == self._session.rank + 1

    def _post(self, stage: str, vote: Vote, decisive: bool) -> bool:
        """Posts a node's vote unless it has one, and returns whether it did."""
        key = f"{stage}/{vote.node}"
        if self._records.get(key, Vote) or self._records.propose(key, vote) != vote:
            return False
        if vote.trouble and decisive:
            self._records.propose(f"{stage}/result", vote)
        self._records.add(f"{stage}/votes", 1)
        return True

    def _conclude(self, stage: str, voters: Sequence[int], tally: Tally) -> None:
        if votes := self._records.get_all([f"{stage}/{node}" for node in voters], Vote):
            self._records.propose(f"{stage}/result", tally(votes))

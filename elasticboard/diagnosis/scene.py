"""One round's evidence, sorted into what still holds."""

from dataclasses import dataclass
from functools import cached_property

from elasticboard.diagnosis.effects import is_effect
from elasticboard.events import DEFAULT_HANG_TIMEOUT, Frame, RankPulse, Snapshot, user_frame
from elasticboard.events.text import unpack_ranks
from elasticboard.state import Job, Round

EVIDENCE_DUE = 8.0  # seconds; by then every live rank that stands still has been asked twice


@dataclass(frozen=True)
class Scene:
    job: Job
    round: Round

    @cached_property
    def world_size(self) -> int:
        return self.round.world_size

    @cached_property
    def pulses(self) -> dict[int, RankPulse]:
        return self.round.rank_pulses

    @cached_property
    def stuck(self) -> dict[int, Snapshot]:
        """The ranks that have not moved since their last stall snapshot, or never did again."""
        return {rank: snapshot for rank, snapshot in self.round.stalled.items() if self._holds(snapshot)}

    def _holds(self, snapshot: Snapshot) -> bool:
        rank, round = snapshot.rank, self.round
        latest, raised, ended = round.snapshots[rank], round.raised.get(rank), round.exits.get(rank)
        if raised and raised.seq > snapshot.seq:  # the wait itself failed, as on a time-out
            same_call = user_frame(raised.error.frames) == snapshot.where and latest.step == snapshot.step
            return is_effect(raised.error) and same_call
        if latest.reason == "exit" or (ended and ended.succeeded):
            return False
        if latest.issued != snapshot.issued or (latest.completed != snapshot.completed and not ended):
            return False
        pulse, now = round.pulses.get(snapshot.node), self.pulses.get(rank)
        if not pulse or not now or pulse.seq < snapshot.seq:
            return True
        return now.issued == snapshot.issued and (now.completed == snapshot.completed or bool(ended))

    def idle(self, rank: int) -> float:
        """Seconds for which a stuck rank has stood still, by its own node's clock."""
        pulse, snapshot = self.pulses.get(rank), self.stuck[rank]
        return max(snapshot.idle, pulse.idle if pulse and pulse.issued == snapshot.issued else 0.0)

    def began(self, rank: int) -> float:
        return self.stuck[rank].time - self.stuck[rank].idle

    @cached_property
    def left(self) -> set[int]:
        """The ranks whose script has come to an end by itself."""
        exited = {rank for rank, ended in self.round.exits.items() if ended.succeeded}
        return exited | {rank for rank, seen in self.round.snapshots.items() if seen.reason == "exit"}

    def has_left(self, rank: int) -> bool:
        return rank in self.left

    def exit_place(self, rank: int) -> Frame | None:
        ended, latest = self.round.exits.get(rank), self.round.snapshots.get(rank)
        if latest and latest.reason == "exit" and latest.where:
            return latest.left_at if latest.left_at and "())" in latest.where.source else latest.where
        told = user_frame(ended.frames) if ended and ended.exact else None
        return told or (latest.left_at if latest else None)

    @cached_property
    def _aliases(self) -> dict[int, int]:
        """Groups speak of the ranks that the script chose, which need not be the launcher's."""
        chosen = {item.init.rank: rank for rank, item in self.round.snapshots.items() if item.init}
        return {alias: rank for alias, rank in chosen.items() if alias != rank}

    def launcher_rank(self, rank: int) -> int:
        return self._aliases.get(rank, rank)

    @cached_property
    def _unpacked(self) -> dict[str, list[int]]:
        return {}

    def unpack(self, members: str) -> list[int]:
        if members not in self._unpacked:
            self._unpacked[members] = [self.launcher_rank(rank) for rank in unpack_ranks(members)]
        return self._unpacked[members]

    @cached_property
    def one_world(self) -> bool:
        """False where the script forms worlds of its own, whose groups share names but nothing else."""
        inits = [item.init for item in self.round.snapshots.values() if item.init]
        return all(init.world_size == self.world_size for init in inits)

    @property
    def hang_timeout(self) -> float:
        return self.job.config.hang_timeout if self.job.config else DEFAULT_HANG_TIMEOUT

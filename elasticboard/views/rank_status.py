"""Sums up each rank's condition in a word and a few numbers."""

from dataclasses import dataclass
from typing import Literal

from elasticboard.events import RankPulse
from elasticboard.state import Round, rank_lags
from elasticboard.views.parts import Tone
from elasticboard.views.scene import Scene

RankState = Literal[
    "culprit", "failed", "lost", "awaited", "waiting", "saving", "starting", "running", "finished", "stopped"
]
RANK_TONES: dict[RankState, Tone] = {
    "culprit": "fault", "failed": "fault", "lost": "idle", "awaited": "meet", "waiting": "wait",
    "saving": "save", "starting": "start", "running": "good", "finished": "good", "stopped": "idle",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class RankStatus:
    """One rank's state and latest figures."""

    rank: int
    node: str
    state: RankState
    pulse: RankPulse | None
    lag: int | None  # steps behind the foremost rank


def rank_statuses(scene: Scene, round: Round) -> list[RankStatus]:
    """Returns the status of every rank, in order. A past round is shown as it ended."""
    current = round.number == scene.job.round_number
    findings = [
        finding
        for finding in scene.moment.findings
        if finding.round == round.number and (finding.active or not current) and finding.severity != "info"
    ]
    culprits = {rank for finding in findings for rank in finding.culprits}
    waiting = {rank for finding in findings if finding.blocking for rank in finding.waiting}
    stall = round.open_stall
    waiting.update(stall.arrived if stall else ())
    awaited = set(stall.missing if stall else ())
    saving = {save.rank for save in round.saves() if not save.ended}
    nodes = {rank: placement.node for placement in round.placements.values() for rank in placement.ranks}
    node_states, pulses, lags = scene.job.node_states(scene.now), round.rank_pulses, rank_lags(round)
    under_way = round.is_under_way  # a rank's own pulse may be older than the round's first step
    over = not current or scene.moment.finished

    def state(rank: int) -> RankState:
        end = round.exits.get(rank)
        if rank in culprits and not (end and end.failed):
            return "culprit"
        if end:
            if end.failed:  # beside a known culprit, the others' failures are only its effects
                return "failed" if rank in culprits or not culprits else "stopped"
            return "stopped" if end.stopped else "finished"
        if scene.job.imported and rank in waiting:
            return "waiting"
        if over or node_states.get(nodes.get(rank, "")) in ("dead", "lost", "exited"):
            return "lost"
        if rank in saving:
            return "saving"
        if rank in waiting:
            return "waiting"
        if rank in awaited:
            return "awaited"
        if round.ending and round.ending.action != "succeed":  # its agent is stopping it
            return "stopped"
        return "running" if under_way else "starting"

    # Bounded by what was logged: a damaged world size must not fill the memory.
    size = min(round.world_size, len(nodes) + (1 << 16))
    return [
        RankStatus(rank, nodes.get(rank, ""), state(rank), pulses.get(rank), lags.get(rank))
        for rank in range(size)
    ]


def suspects(statuses: list[RankStatus]) -> list[int]:
    """Returns the ranks to look at first."""
    order = ("culprit", "failed", "awaited", "lost")
    return [item.rank for state in order for item in statuses if item.state == state]

"""Joins what the nodes have noticed to the finding that it bears on, so that one incident is one finding."""

from typing import Protocol

from msgspec.structs import replace

from elasticboard.diagnosis.evidence.gpu_faults import gpu_faults
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.evidence.notices import Suspects, spells, suspects_of
from elasticboard.diagnosis.rules.health import (
    disk_space,
    gpu_degraded,
    host_memory,
    ports,
    starved_cpu,
    storage_silent,
)
from elasticboard.diagnosis.rules.health.gpu_memory import with_gpu_memory
from elasticboard.diagnosis.rules.health.memory_growth import with_growth
from elasticboard.diagnosis.rules.health.notices import CRASHES, WAITS, Bearing, told
from elasticboard.diagnosis.wording import CANNOT_TELL_RANK_OR_LINK, MOST_CLAUSES, sentence
from elasticboard.events import Finding, HealthNotice, Kind
from elasticboard.events.health import Topic
from elasticboard.events.kinds import traits_of


class _Trouble(Protocol):
    """What each of the files for notices has."""

    @property
    def KIND(self) -> Kind | None: ...  # of its own warning

    @property
    def ADVICE(self) -> dict[Topic, str]: ...

    def bearing(self, finding: Finding, suspects: Suspects, notice: HealthNotice) -> Bearing: ...


_TROUBLES: tuple[_Trouble, ...] = (gpu_degraded, ports, host_memory, disk_space, storage_silent, starved_cpu)
_BY_TOPIC = {topic: trouble for trouble in _TROUBLES for topic in trouble.ADVICE}


def with_health(
    evidence: RoundEvidence, cause: Finding | None, advisories: list[Finding]
) -> tuple[Finding | None, list[Finding]]:
    """Returns a round's cause and advisories, without the warnings that have become part of another."""
    absorbed: set[Kind | None] = set()

    def joined(finding: Finding) -> Finding:
        if finding.severity == "info":
            return finding
        suspects = suspects_of(evidence, finding)
        bearings = _bearings(evidence, finding, suspects)
        # A warning of what is yet to come must not vanish into a wait that may pass.
        least = Bearing.FACT if finding.severity == "error" else Bearing.LIKELY_CAUSE
        absorbed.update(_BY_TOPIC[notice.topic].KIND for bearing, notice in bearings if bearing >= least)
        if any(_tells_of(finding, notice.node) for _, notice in bearings):
            return finding
        return _with_figures(evidence, _with_notices(finding, bearings), suspects)

    cause = joined(cause) if cause else None
    advisories = [joined(item) if item.kind == Kind.STRAGGLER else item for item in advisories]
    return with_growth(evidence, cause, [item for item in advisories if item.kind not in absorbed])


def _tells_of(finding: Finding, node: str) -> bool:
    """Whether a finding has a node's notice already, as one that a rule has taken from the log may."""
    in_facts = any(fact.startswith(f"On {node}, ") for fact in finding.evidence)
    return in_facts or f"; on {node}, " in finding.summary


def _bearings(
    evidence: RoundEvidence, finding: Finding, suspects: Suspects
) -> list[tuple[Bearing, HealthNotice]]:
    """Returns the open notices that bear on a finding, the most telling first."""
    notices = [
        item.notice for item in spells(evidence) if not item.is_over and item.notice.topic in _BY_TOPIC
    ]
    # What the waiting ranks suffer as well does not explain why they wait.
    waiting = frozenset(finding.waiting if finding.kind == Kind.STRAGGLER else ())
    placements = evidence.round.placements
    shared = {
        item.topic for item in notices if waiting.intersection(item.ranks or placements[item.node].ranks)
    }
    found = []
    for notice in notices:
        if bearing := _BY_TOPIC[notice.topic].bearing(finding, suspects, notice):
            found.append((Bearing.FACT if notice.topic in shared else bearing, notice))
    return sorted(found, key=lambda pair: -pair[0])


def _with_notices(finding: Finding, bearings: list[tuple[Bearing, HealthNotice]]) -> Finding:
    facts = [sentence(told(notice)) for _, notice in bearings[:MOST_CLAUSES]]
    causes = [notice for bearing, notice in bearings if bearing is Bearing.LIKELY_CAUSE]
    if not causes:
        return replace(finding, evidence=[*facts, *finding.evidence])
    first, trouble = causes[0], _BY_TOPIC[causes[0].topic]
    return replace(
        finding,
        summary=sentence(f"{finding.summary.removesuffix('.')}; {told(first)}"),
        evidence=[*facts[1:], *(fact for fact in finding.evidence if fact != CANNOT_TELL_RANK_OR_LINK)],
        advice=trouble.ADVICE[first.topic],
        nodes=list(dict.fromkeys(notice.node for notice in causes if notice.topic == first.topic)),
        blames=traits_of(trouble.KIND or "").blames,
    )


def _with_figures(evidence: RoundEvidence, finding: Finding, suspects: Suspects) -> Finding:
    """Adds what is no notice: who held a GPU's memory, a lack of CPU, and a GPU's earlier fault."""
    if finding.kind == Kind.OUT_OF_MEMORY:
        return with_gpu_memory(evidence, finding, suspects)
    facts = starved_cpu.pressure_facts(evidence, suspects) if finding.kind == Kind.STRAGGLER else []
    if finding.kind in (*WAITS, *CRASHES, Kind.STRAGGLER) and finding.kind != Kind.HARDWARE_FAULT:
        faults = [item.event for item in gpu_faults(evidence) if suspects.ranks.intersection(item.ranks)]
        facts += [f"Earlier, on {fault.node}, {fault.text}." for fault in faults[:1]]
    return replace(finding, evidence=list(dict.fromkeys([*facts, *finding.evidence]))) if facts else finding

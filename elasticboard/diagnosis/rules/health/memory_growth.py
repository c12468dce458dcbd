"""A rank's memory grows from step to step, which ends with a kill or an out-of-memory error.

The memory of rank 0 grows by 3.0 MiB a step (train.py:28), and at this rate runs out in about 7 min.
"""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from msgspec.structs import replace

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.diagnosis.evidence.notices import suspects_of
from elasticboard.diagnosis.wording import at, locations, sentence
from elasticboard.events import Finding, Kind, MemoryGrowing
from elasticboard.events.memory import Place
from elasticboard.events.text import format_bytes, format_duration, format_ranks, plural

_ADVICE: dict[Place, str] = {
    "rank": "Find what is kept from step to step, such as a list of tensors, and keep less of it.",
    "children": "Find what the dataset or its transforms keep for each sample, and bound it.",
    "copies": "Keep the dataset in tensors or NumPy arrays, not in Python objects, or use fewer workers.",
    "gpu": "Find which tensors are kept from step to step, and keep `.item()` or `.detach().cpu()` instead.",
}
_WITHOUT_GRAPH = "Keep `.item()` or `.detach()` of the tensor instead, so that each step's graph is freed."
_ENDED_BY_IT = (Kind.WORKER_KILLED, Kind.OUT_OF_MEMORY, Kind.NODE_LOST)


@derived
def _growths(evidence: RoundEvidence) -> list[MemoryGrowing]:
    """Returns the latest word on each growth that goes on, or if none does, on those that have stopped."""
    logged = (item for item in evidence.job.all(MemoryGrowing) if item.round == evidence.round.number)
    latest = {(item.rank, item.place): item for item in logged}.values()
    return [item for item in latest if not item.over] or list(latest)


def _first_end(growths: list[MemoryGrowing]) -> tuple[float, MemoryGrowing] | None:
    """Returns when the first limit is reached, and by which growth. The ranks of a node share its memory."""
    node_rates: Counter[str] = Counter()
    for item in growths:
        node_rates[item.node] += 0 if item.place == "gpu" else item.per_second
    ends = [
        (
            item.time + item.free / max(1, item.per_second if item.place == "gpu" else node_rates[item.node]),
            item,
        )
        for item in growths
        if item.free is not None
    ]
    return min(ends, key=lambda pair: pair[0], default=None)


def _what_grows(growths: list[MemoryGrowing], world_size: int) -> str:
    """Returns `the memory of rank 0 grows by 3.0 MiB a step (train.py:28)` for growths of one place."""
    first, ranks = growths[0], [item.rank for item in growths]
    who = "every rank" if len(ranks) == world_size > 1 else format_ranks(ranks)
    if first.place in ("children", "copies"):
        who = f"the child processes of {who}, such as DataLoader workers,"
    rate = format_bytes(median(item.per_step for item in growths))
    where = next((item.where for item in growths if item.where), None)
    memory, verb = "GPU memory" if first.place == "gpu" else "memory", "grew" if first.over else "grows"
    return f"the {memory} of {who} {verb} by {rate} a step{at(where)}"


def _facts(growth: MemoryGrowing, holder: MemoryGrowing | None) -> Iterator[str]:
    size = f", to {format_bytes(growth.size)}" if growth.size else ""
    span = f"{plural(growth.steps, 'step')} and {format_duration(growth.seconds)}"
    yield f"On rank {growth.rank} it has grown evenly by {format_bytes(growth.grown)} in {span}{size}."
    if holder:
        graphs = ", and what is added to it keeps autograd's graph alive" if holder.keeps_graphs else ""
        yield f"The script's `{holder.holder}` grows with it{graphs}."
    if growth.place == "copies":
        yield "They copy pages that they have shared with the rank, as reading a Python object does."
    if growth.free is not None and growth.limit and not growth.over:
        whose = "Its GPU" if growth.place == "gpu" else f"{'The cgroup on ' * growth.of_cgroup}{growth.node}"
        most = "at most " if growth.place == "gpu" else ""
        yield f"{whose} had {most}{format_bytes(growth.free)} of its {format_bytes(growth.limit)} left."


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    if not (growths := _growths(evidence)):
        return
    first_told = next(item.time for item in evidence.job.all(MemoryGrowing) if item.round == growths[0].round)
    awaits_nodes = len({item.node for item in growths}) < len(evidence.round.placements)
    if awaits_nodes and evidence.job.heard - first_told < thresholds.GROWTH_DUE and not evidence.is_over:
        return
    end, main = _first_end(growths) or (None, growths[0])
    by_place: dict[Place, list[MemoryGrowing]] = {item.place: [] for item in (main, *growths)}
    for item in growths:
        by_place[item.place].append(item)
    summary, *others = (_what_grows(own, evidence.world_size) for own in by_place.values())
    if main.over:
        summary += ", and has levelled off"
    elif end and (left := end - max(main.time, evidence.round.last_progress)) >= 1:
        summary += f", and at this rate runs out in about {format_duration(left)}"
    elif end:
        summary += ", and is about to run out"
    holder = next((item for item in (main, *by_place[main.place]) if item.holder), None)
    ranks = sorted({item.rank for item in growths})
    yield Finding(
        kind=Kind.MEMORY_GROWING,
        severity="warning",
        active=not main.over,
        culprits=[] if len(ranks) == evidence.world_size > 1 else ranks,
        nodes=sorted({item.node for item in growths}),
        locations=locations(
            {item.rank: item.where for item in growths if item.where}, "keeps more each step"
        ),
        summary=sentence(summary),
        evidence=[*_facts(main, holder), *(sentence(f"also, {text}") for text in others)],
        advice=_WITHOUT_GRAPH if holder and holder.keeps_graphs else _ADVICE[main.place],
        time=min(item.time - item.began_ago for item in growths),
    )


def with_growth(
    evidence: RoundEvidence, cause: Finding | None, advisories: list[Finding]
) -> tuple[Finding | None, list[Finding]]:
    """Makes the growth a part of what it has led to: a worker's end, or the warning of its node."""
    growing = next((item for item in advisories if item.kind == Kind.MEMORY_GROWING and item.active), None)
    if not growing:
        return cause, advisories
    others = [item for item in advisories if item is not growing]
    on_host = {item.node for item in _growths(evidence) if item.place != "gpu"}
    if cause and cause.kind in _ENDED_BY_IT:
        # The kernel may kill any process of the node.
        nodes = set(growing.nodes) if cause.kind == Kind.OUT_OF_MEMORY else on_host
        if nodes & suspects_of(evidence, cause).nodes:
            fact = f"Before that: {growing.summary}"
            if fact in cause.evidence:  # a finding from the log has it already
                return cause, others
            places = [*cause.locations, *growing.locations]
            return replace(cause, evidence=[fact, *cause.evidence], locations=places), others
    for index, warning in enumerate(others):
        if warning.kind == Kind.MEMORY_RUNNING_OUT and warning.active and on_host.intersection(warning.nodes):
            others[index] = replace(
                growing,
                kind=warning.kind,
                nodes=warning.nodes,
                evidence=[warning.summary, *warning.evidence, *growing.evidence],
            )
            return cause, others
    return cause, advisories

"""The first cause of a round's failure, with its effects folded in."""

from dataclasses import dataclass

from msgspec.structs import replace

from elasticboard.diagnosis import startup
from elasticboard.diagnosis.blame import EXITS, detours
from elasticboard.diagnosis.checkpoints import unreadable_checkpoint
from elasticboard.diagnosis.effects import is_effect, is_timeout
from elasticboard.diagnosis.exits import uneven_end
from elasticboard.diagnosis.incomplete_checkpoints import resume_from_incomplete
from elasticboard.diagnosis.phrases import (
    at,
    clauses,
    locations,
    sentence,
    sides_by,
    some_but_not_all,
    subject,
)
from elasticboard.diagnosis.scene import Scene
from elasticboard.diagnosis.sizes import different_models, wrong_sizes
from elasticboard.diagnosis.waits import Waits, in_blocking_call
from elasticboard.events import Error, Finding, Frame, WorkerExited, user_frame
from elasticboard.events.text import format_bytes, format_duration, format_ranks

GROWTH = 1.1  # of resident memory, before a trend is worth a suspicion
_SIGNAL_ADVICE = {
    "SIGSEGV": "Native code touched memory that it does not own. Check what that line passes to it.",
    "SIGABRT": "Native code gave up. Its reason is in the worker's stderr, just before the end.",
    "SIGBUS": "Often /dev/shm is full, or a mapped file has shrunk. In a container, raise --shm-size.",
}


@dataclass(frozen=True)
class Failure:
    rank: int
    error: Error | None
    ended: WorkerExited | None
    time: float
    effect: bool

    @property
    def where(self) -> Frame | None:
        return user_frame(self.error.frames if self.error else self.ended.frames if self.ended else ())

    @property
    def what(self) -> str:
        return self.error.type if self.error else self.ended.how if self.ended else ""


def failures(scene: Scene, waits: Waits) -> dict[int, Failure]:
    """Without what the agent's own stopping brought about."""
    round, found = scene.round, {}
    gone = ending.gone if (ending := round.ending) else ()
    for rank in sorted(round.raised.keys() | round.exits.keys()):
        raised, ended = round.raised.get(rank), round.exits.get(rank)
        told = round.endings.get(raised.node) if raised else None
        if raised and ended and ended.stopped and (not told or told.seq < raised.seq):
            raised = None
        if raised and ended and ended.succeeded:
            continue
        event = raised or (ended if ended and ended.failed else None)
        if not event or event.node in gone:
            continue
        # NCCL's watchdog ends a rank that has waited too long with an abort.
        timed_out = bool(ended and ended.signal == "SIGABRT" and rank in waits.of and waits.of[rank].blocked)
        last = round.snapshots.get(rank)
        error = raised.error if raised else last.printed if last and ended and ended.code else None
        found[rank] = Failure(rank, error, ended, event.time, is_effect(error) if error else timed_out)
    return found


def _effects(failed: dict[int, Failure]) -> tuple[dict[int, Frame | None], list[str]]:
    effects = {rank: failure for rank, failure in failed.items() if failure.effect}
    if not effects:
        return {}, []
    late = any(not failure.error or is_timeout(failure.error) for failure in effects.values())
    fact = f"{subject(effects, 'timed out' if late else 'lost the connection')}, which is an effect of this"
    return {rank: failure.where for rank, failure in effects.items()}, [sentence(fact)]


def _killed(ended: WorkerExited) -> tuple[str, list[str], str]:
    facts, grew = [], False
    if len(ended.memory) > 1:
        (since, first), (_, last) = ended.memory[0], ended.memory[-1]
        grew = last > GROWTH * first
        trend = f"grew from {format_bytes(first)} to" if grew else "was steady at about"
        facts.append(f"Its memory {trend} {format_bytes(last)} in its last {format_duration(since)}.")
    leak = "Find what is kept from step to step, such as a list of tensors, or give the job more memory."
    if ended.oom_kills:
        return (
            "out_of_memory",
            [f"The kernel killed for memory in its cgroup ({ended.oom_kills}×).", *facts],
            leak,
        )
    if ended.own_signal:
        facts.append("It sent the signal to itself.")
    elif ended.read_from:
        facts.append("A log does not tell who sent the signal. Most often it is the kernel, for memory.")
    else:
        count = (
            "The cgroup's OOM count is not readable"
            if ended.oom_kills is None
            else "The cgroup counts no OOM kill"
        )
        facts.append(f"{count}, so cannot tell who sent the signal.")
    return (
        "worker_killed",
        facts,
        f"It may have run out of memory. {leak}" if grew else "Look at `dmesg` and the scheduler's log.",
    )


def _first_cause(scene: Scene, failed: dict[int, Failure]) -> Finding:
    causes = {rank: failure for rank, failure in failed.items() if not failure.effect}
    steps = {rank: scene.round.steps_of(rank) for rank in causes}
    # No clock orders failures on different nodes. The earliest step does, and what says more comes first.
    ranks, *rest = sorted(
        sides_by(causes, lambda rank: (causes[rank].what, causes[rank].where)).values(),
        key=lambda side: (
            min(steps[rank] for rank in side),
            not causes[side[0]].where,
            not any(end.first for rank in side if (end := causes[rank].ended)),
            side[0],
        ),
    )
    first = causes[ranks[0]]
    where, ended, note = first.where, first.ended, ""
    facts: list[str] = []
    origins = [] if first.error or not ended or ended.signal else detours(scene.round.snapshots, ranks, EXITS)
    if first.error:
        if earliest := next(reversed(first.error.causes), None):
            origin = user_frame(earliest.frames)
            facts.append(sentence(f"it came from {earliest.type}{at(origin)}: {earliest.gist}"))
            origins = locations(dict.fromkeys(ranks, origin), f"raised {earliest.type} first")
        kind, did = (
            "worker_exception",
            f"raised {first.error.type}{at(where)}: {first.error.gist}",
        )
        advice = (
            "Fix that line; the whole traceback is in the worker's stderr and in `elasticboard events "
            "--json`."
        )
        if first.error.type in ("OutOfMemoryError", "MemoryError"):
            kind, advice = "out_of_memory", "Use a smaller batch, or find what is kept from step to step."
    else:
        assert ended
        note = "" if ended.exact else "last seen here"
        how = ended.how.replace("was ", "were ", len(ranks) > 1)
        kind, did = "worker_crashed", how + (at(where) if ended.exact else "")
        advice = _SIGNAL_ADVICE.get(ended.signal, "See the worker's own output.")
        if ended.signal == "SIGKILL":
            kind, facts, advice = _killed(ended)
    if steps[ranks[0]]:
        facts.append(f"That was after {steps[ranks[0]]:,} optimizer steps of this round.")
    facts += (
        [
            sentence(
                "also: "
                + clauses(
                    f"{format_ranks(side)}, {causes[side[0]].what}{at(causes[side[0]].where)}"
                    for side in rest
                )
            )
        ]
        if rest
        else []
    )
    return Finding(
        kind=kind,
        severity="error",
        culprits=some_but_not_all(ranks, scene.world_size),
        locations=locations({rank: causes[rank].where for rank in ranks}, note) + origins,
        summary=sentence(f"{format_ranks(ranks)} {did}".removesuffix(": ")),
        evidence=facts,
        advice=advice,
    )


def _late_ranks(scene: Scene, failed: dict[int, Failure]) -> Finding | None:
    """A short time-out, or one in a call that leaves no entry, such as monitored_barrier."""
    if not any(failure.error and is_timeout(failure.error) for failure in failed.values()):
        return None
    snapshots = scene.round.snapshots
    late = {
        rank: item.where
        for rank, item in snapshots.items()
        if rank not in failed and item.reason == "stop" and not in_blocking_call(item)
    }
    if not late:
        return None
    return Finding(
        kind="missing_rank",
        severity="error",
        culprits=sorted(late),
        locations=locations(late),
        summary=sentence(
            f"{subject(late, 'was', 'were')} still elsewhere{at(late[min(late)])} when the others' wait "
            "timed out"
        ),
        advice=(
            "Look at that line. If it is rightly slow, "
            "give the call or init_process_group a longer `timeout`."
        ),
    )


def _unexplained(failed: dict[int, Failure]) -> Finding:
    first = failed[min(failed)]
    return Finding(
        kind="communication_failed",
        severity="error",
        summary=sentence(
            f"{subject(failed, 'failed')} to reach a peer{at(first.where)}, and no rank failed before that"
        ),
        evidence=[
            first.error.headline if first.error else first.what,
            "Cannot tell from this evidence which rank or link is at fault.",
        ],
        advice="Check the network between the nodes, and that every node writes to the same log.",
        locations=locations({rank: failure.where for rank, failure in failed.items()}),
    )


def crash(scene: Scene, failed: dict[int, Failure], hang: Finding | None) -> Finding:
    """`hang` is what the ranks were stuck in before, if anything."""
    snapshots = scene.round.snapshots
    causes = [failure for failure in failed.values() if not failure.effect]
    finding = next(
        (item for item in startup.contradictions(scene, snapshots, failed=True) if item.severity == "error"),
        None,
    )
    aborted = [failure.rank for failure in causes if failure.ended and failure.ended.signal == "SIGABRT"]
    errors = {failure.rank: failure.error for failure in causes}
    finding = finding or wrong_sizes(scene, aborted) or different_models(scene, errors)
    if not finding and causes:
        finding = resume_from_incomplete(scene, errors) or unreadable_checkpoint(scene, errors)
        finding = finding or _first_cause(scene, failed)
    if not finding and hang and not any(map(scene.has_left, scene.round.workers)):
        finding = replace(hang, severity="error")
    stacks = {rank: failure.error.frames if failure.error else () for rank, failure in failed.items()}
    finding = finding or uneven_end(scene, stacks) or _late_ranks(scene, failed)
    if not finding:
        return replace(_unexplained(failed), time=min(failure.time for failure in failed.values()))
    placed = {rank for location in finding.locations for rank in location.ranks}
    places, facts = _effects(failed)
    return replace(
        finding,
        waiting=finding.waiting or sorted(places.keys() - set(finding.culprits)),
        locations=finding.locations
        + locations({rank: places[rank] for rank in places.keys() - placed}, "failed as an effect"),
        evidence=finding.evidence + facts,
        time=finding.time or min(failure.time for failure in causes or failed.values()),
        blocking=False,
    )

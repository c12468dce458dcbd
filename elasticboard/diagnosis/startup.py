"""init_process_group calls that contradict the launcher, or dial an address that nobody serves."""

from collections.abc import Iterator, Mapping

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
from elasticboard.events import Finding, InitCall, Severity, Snapshot
from elasticboard.events.text import format_ranks

LATECOMERS = 6.0  # seconds to wait for the other ranks' calls, which tell one rank's mistake from everyone's


def _finding(
    scene: Scene, calls: Mapping[int, InitCall], wrong: list[int], kind: str, severity: Severity, *text: str
) -> Finding:
    summary, evidence, advice = text
    others = sorted(calls.keys() - set(wrong))
    culprits = some_but_not_all(wrong, len(calls)) if others else []
    return Finding(
        kind=kind,
        severity=severity,
        culprits=culprits,
        waiting=[rank for rank in sorted(calls) if rank not in culprits and not calls[rank].done],
        locations=[
            *locations({rank: calls[rank].where for rank in wrong}),
            *locations({rank: calls[rank].where for rank in others}, "waiting"),
        ],
        summary=sentence(summary),
        evidence=[evidence],
        advice=advice,
        time=min(scene.round.snapshots[rank].time - scene.round.snapshots[rank].idle for rank in calls),
        blocking=not all(call.done for call in calls.values()),
    )


def _world_size(scene: Scene, calls: Mapping[int, InitCall], failed: bool) -> Finding | None:
    wrong = [rank for rank, call in calls.items() if call.world_size != scene.world_size]
    if not wrong:
        return None
    call = calls[wrong[0]]
    stuck = [rank for rank in wrong if not calls[rank].done]
    # With a store of its own, a script may mean to form another world, even with outside processes.
    proven = failed or any(
        calls[rank].address.rpartition(":")[2] == calls[rank].launcher_address.rpartition(":")[2]
        for rank in stuck
    )
    earlier = [
        round
        for round in scene.job.rounds
        if round.number < scene.round.number and round.world_size == call.world_size
    ]
    evidence = f"The launcher set WORLD_SIZE={scene.world_size} in rendezvous version {scene.round.number}."
    if earlier:
        evidence += (
            f" {call.world_size} was the size in version {earlier[-1].number}, "
            "so the script has kept the old one."
        )
    return _finding(
        scene,
        calls,
        wrong,
        "world_size_mismatch",
        "error" if proven else "warning",
        f"{subject(wrong, 'passes', 'pass')} world_size={call.world_size} to "
        f"init_process_group{at(call.where)}, but the job has {scene.world_size} ranks",
        evidence,
        "Leave out `rank` and `world_size`: torch then reads them from the launcher, in every round.",
    )


def _ranks(scene: Scene, calls: Mapping[int, InitCall]) -> Finding | None:
    claims = sides_by(calls, lambda rank: calls[rank].rank)
    clashes = {
        claim: ranks for claim, ranks in claims.items() if len(ranks) > 1 or not 0 <= claim < scene.world_size
    }
    if not clashes:
        return None
    wrong = [rank for rank, call in calls.items() if call.rank != rank]
    unclaimed = set(range(scene.world_size)) - claims.keys() if len(calls) == scene.world_size else set()
    told = clauses(
        f"{subject(ranks, 'passes', 'both pass' if len(ranks) == 2 else 'all pass')} rank={claim}"
        for claim, ranks in clashes.items()
    )
    return _finding(
        scene,
        calls,
        wrong,
        "rank_mismatch",
        "error",
        f"{told} to init_process_group{at(calls[wrong[0]].where) if wrong else ''}",
        f"Nobody takes {format_ranks(unclaimed)}."
        if unclaimed
        else f"The world has {scene.world_size} ranks, and each must be taken once.",
        "Use RANK, not LOCAL_RANK, or leave `rank` out so that torch reads it from the launcher.",
    )


def _address(scene: Scene, calls: Mapping[int, InitCall]) -> Finding | None:
    """A master that is late looks the same, so this waits until rank 0 has made its own call."""
    if not (master := next((call for call in calls.values() if call.rank == 0), None)):
        return None
    wrong = [
        rank
        for rank, call in calls.items()
        if (master if call.address == master.address else call).served is False
    ]
    if not wrong:
        return None
    call = calls[wrong[0]]
    chosen = call.address != call.launcher_address
    if chosen:
        advice = "Do not set MASTER_ADDR, MASTER_PORT or `init_method` in the script."
    elif scene.job.launcher:
        advice = "Check that this machine's loopback interface is up, and that no firewall blocks it."
    else:
        advice = "Give every node a --local-addr that the others can resolve and reach."
    return _finding(
        scene,
        calls,
        wrong,
        "unserved_address",
        "error",
        f"{subject(wrong, 'dials', 'dial')} {call.address} in init_process_group{at(call.where)}, "
        "and nothing serves that address",
        f"The launcher's store is at {call.launcher_address}. Under an elastic agent, "
        "rank 0 does not open one of its own."
        if chosen
        else "That is the launcher's own address, and it cannot be reached from there.",
        advice,
    )


def contradictions(scene: Scene, snapshots: Mapping[int, Snapshot], failed: bool) -> Iterator[Finding]:
    calls = {rank: snapshot.init for rank, snapshot in sorted(snapshots.items()) if snapshot.init}
    if not failed and (inside := [rank for rank, call in calls.items() if not call.done]):
        ready = len(calls) == scene.world_size and all(snapshots[rank].repeats for rank in inside)
        if not ready and max(snapshots[rank].idle for rank in inside) < LATECOMERS:
            return
        if not ready:
            calls = {rank: call for rank, call in calls.items() if call.done or snapshots[rank].repeats}
    unfinished = not all(call.done for call in calls.values())
    size = _world_size(scene, calls, failed and unfinished)
    if size and size.severity == "error":
        yield size
    elif finding := (unfinished and (_address(scene, calls) or (not size and _ranks(scene, calls)))) or size:
        yield finding

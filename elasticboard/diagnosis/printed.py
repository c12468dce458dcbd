"""Failures that are known only by what the processes printed."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from elasticboard.diagnosis import effects
from elasticboard.diagnosis.crashes import Failure, crash
from elasticboard.diagnosis.exits import uneven_end
from elasticboard.diagnosis.phrases import CANNOT_TELL, at, clauses, locations, sentence, sides_by, subject
from elasticboard.diagnosis.queues import Queues, stream
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Error, ErrorPrinted, Finding, Location, WorkerRaised, user_frame
from elasticboard.events.text import format_ranks

_BEYOND_WORLD = re.compile(r"rank < size\. (\d{1,9}) vs (\d{1,9})")
_OVERSIZED = re.compile(r"op\.preamble\.length <= op\.nbytes\. (\d{1,18}) vs (\d{1,18})")
_FINGERPRINT = re.compile(r"CollectiveFingerPrint\((.*?)(?:\), but Rank|$)")
_PEER = re.compile(r"from (rank \d{1,9})\. Please check|(?:by peer|Read error) (\[[^\]]{1,60}\])")
# Horovod's and NCCL's own words, and those of older torch, which name no library.
_LATE = re.compile(
    r"Socket Timeout$|Application timeout caused|Timed out initializing process group"
    r"|The client socket has timed out"
)
_GONE = re.compile(
    r"Horovod has been shut down|Connection closed by remote peer|^(?:Broken pipe|Connection reset by peer)$"
)


def is_timeout(error: Error) -> bool:
    return effects.is_timeout(error) or bool(_LATE.match(error.message))


def is_effect(error: Error) -> bool:
    return effects.is_effect(error) or is_timeout(error) or bool(_GONE.search(error.message))


def unranked(scene: Scene) -> list[ErrorPrinted]:
    return [item for item in scene.job.all(ErrorPrinted) if item.round == scene.round.number]


def _last_words(scene: Scene) -> list[WorkerRaised | ErrorPrinted]:
    return [*scene.round.raised.values(), *(item for item in unranked(scene) if item.last_words)]


def _place(event: WorkerRaised | ErrorPrinted) -> list[Location]:
    frame, ranks = user_frame(event.error.frames), [event.rank] if isinstance(event, WorkerRaised) else []
    return [Location(ranks, frame.file, frame.line, frame.function, frame.source)] if frame else []


def failures(scene: Scene) -> dict[int, Failure]:
    """An exit counts as a cause only if nothing that was printed may account for it."""
    round, found = scene.round, {}
    nameless = any(item.last_words for item in unranked(scene))
    watched = any(seen.collectives for seen in scene.stuck.values())
    for rank in sorted(round.raised.keys() | round.exits.keys()):
        raised, ended = round.raised.get(rank), round.exits.get(rank)
        if raised:
            found[rank] = Failure(rank, raised.error, ended, raised.time, is_effect(raised.error))
        elif ended and ended.failed:
            waited = rank in scene.stuck and bool(scene.stuck[rank].collectives)
            # After one rank's time-out, NCCL aborts the others as well.
            explained = ((watched or nameless) and ended.signal == "SIGABRT") or (
                nameless and not ended.signal
            )
            if waited or not explained:
                found[rank] = Failure(rank, None, ended, ended.time, waited)
    return found


def contradictions(scene: Scene) -> Iterator[Finding]:
    """gloo's checks, which fail on a rank that need not be at fault."""
    for event in _last_words(scene):
        where = at(user_frame(event.error.frames))
        if found := _BEYOND_WORLD.search(event.error.message):
            stated = scene.job.imported and scene.job.imported.sized
            yield Finding(
                kind="world_size_mismatch",
                severity="error",
                locations=_place(event),
                summary=f"A process joined as rank {found[1]}, but gave init_process_group a world size of "
                f"{found[2]}{where}.",
                evidence=[
                    f"{event.read_from}: {event.error.headline}",
                    f"The launcher's world has {scene.world_size} ranks."
                    if stated
                    else f"If the rank is the launcher's, the job has at least {int(found[1]) + 1} ranks, "
                    f"and the size is stale or counts one node only.",
                ],
                advice="Leave out `rank` and `world_size`, or read both from the launcher's environment in "
                "every round.",
                time=event.time,
            )
        elif found := _OVERSIZED.search(event.error.message):
            yield Finding(
                kind="size_mismatch",
                severity="error",
                locations=_place(event),
                summary=f"A rank was sent {int(found[1]):,} bytes where it expected "
                f"{int(found[2]):,}{where}.",
                evidence=[
                    f"{event.read_from}: {event.error.gist}",
                    "gloo aborts the receiver, which may be innocent. Cannot tell which side is wrong.",
                ],
                advice="Give the tensors matching shapes and dtypes on every rank.",
                time=event.time,
            )


def fingerprints(scene: Scene) -> Iterator[Finding]:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL, a mismatch raises on the innocent ranks too."""
    events = [item for item in _last_words(scene) if "mismatch between collectives" in item.error.message]
    if not events:
        return
    # The message counts ranks within the group, so only a rank's word on itself is taken.
    own = {
        item.rank: found[1]
        for item in events
        if isinstance(item, WorkerRaised) and (found := _FINGERPRINT.search(item.error.message))
    }
    sides = list(sides_by(own, own.__getitem__).values())
    decided = len(sides) == 2 and len(sides[0]) < len(sides[1]) and len(own) == scene.world_size
    culprits = sides[0] if decided else []
    raised = {item.rank: user_frame(item.error.frames) for item in events if isinstance(item, WorkerRaised)}
    yield Finding(
        kind="collective_mismatch",
        severity="error",
        culprits=culprits,
        waiting=sorted(raised.keys() - set(culprits)),
        locations=locations(raised, "") or _place(events[0]),
        summary="torch found that the ranks made different collective calls"
        + (f"; {subject(culprits, 'is', 'are')} outvoted." if culprits else "."),
        evidence=[
            f"{events[0].read_from}: {events[0].error.headline}",
            *[CANNOT_TELL] * (not culprits),
        ],
        advice="Every rank must make the same calls in the same order, with matching shapes and dtypes.",
        time=events[0].time,
    )


def exception(event: ErrorPrinted) -> Finding:
    error, memory = event.error, event.error.type in ("OutOfMemoryError", "MemoryError")
    facts = [f"Read from {event.read_from}."]
    if not event.who.startswith("rank"):
        facts.append("The log does not tell the global rank.")
    if not event.last_words:
        facts.append("The log goes on after it, so the process may have survived.")
    return Finding(
        kind="out_of_memory" if memory else "worker_exception",
        severity="error" if event.last_words else "warning",
        locations=_place(event),
        summary=sentence(
            f"{event.who or 'a process'} raised {error.type}{at(user_frame(error.frames))}: "
            f"{error.gist}".removesuffix(": ")
        ),
        evidence=facts,
        advice="Use a smaller batch, or find what is kept from step to step." if memory else "Fix that line.",
        time=event.time,
    )


def _weight(failure: Failure) -> int:
    if failure.error:
        return 1 if "NCCL error" in failure.error.message else 2
    return 2 if failure.ended and failure.ended.signal else 0


def causes(scene: Scene, failed: dict[int, Failure]) -> Iterator[Finding]:
    """Beside a failure that says more, a bare exit code or an error of NCCL may be its effect."""
    own = {rank: failure for rank, failure in failed.items() if not failure.effect}
    if own:
        best = max(map(_weight, own.values()))
        own = {rank: failure for rank, failure in own.items() if _weight(failure) == best}
        # torchrun gives the lowest rank as the first where several have failed between two of its looks.
        firsts = [rank for rank, failure in own.items() if failure.ended and failure.ended.first]
        if not best and len(firsts) == 1 and firsts[0] != min(own):
            own = {firsts[0]: own[firsts[0]]}
        finding = crash(
            scene, {rank: item for rank, item in failed.items() if item.effect or rank in own}, None
        )
        if not best and len(own) > 1:
            fact = "The logs have no traceback of theirs, so cannot tell which failed first."
            finding = replace(finding, culprits=[], evidence=[fact, *finding.evidence])
        yield finding
    yield from (exception(item) for item in unranked(scene) if item.last_words and not is_effect(item.error))


def _waiters(scene: Scene, failed: dict[int, Failure]) -> dict[int, Error | None]:
    """The ranks that are known to have been waiting for a peer."""
    watched = dict.fromkeys(rank for rank, seen in scene.stuck.items() if seen.collectives)
    return watched | {
        rank: item.error for rank, item in failed.items() if item.effect and rank not in watched
    }


def _waiting_places(scene: Scene, waiters: dict[int, Error | None]) -> list[Location]:
    return locations(
        {
            rank: user_frame(error.frames) if error else scene.stuck[rank].where
            for rank, error in waiters.items()
            if error or rank in scene.stuck
        },
        "waiting",
    )


def silent_rank(scene: Scene, failed: dict[int, Failure], queues: Queues) -> Iterator[Finding]:
    """Every rank but one timed out at one place, and that one's output is in the logs too."""
    waiters = _waiters(scene, failed)
    silent = [rank for rank in range(scene.world_size) if rank not in waiters]
    timed_out = any(not error or is_timeout(error) for error in waiters.values())
    if not timed_out or len(silent) != 1 or silent[0] not in scene.round.workers or unranked(scene):
        return
    calls = {(queue[0].group, queue[0].position) for queue in queues.pending.values() if queue}
    places, sized = _waiting_places(scene, waiters), scene.job.imported and scene.job.imported.sized
    ended, seen = scene.round.exits.get(silent[0]), scene.stuck.get(silent[0])
    # It may be no member of that group, or its counters may show that it has been there.
    cleared = any(
        silent[0] not in queues.members(rank, call) or (seen and stream(call) in seen.positions)
        for rank in queues.waiters[:1]
        for call in queues.pending[rank]
    )
    if len(calls) > 1 or len(places) > 1 or cleared:
        return
    # An abort may have cut its own message off.
    if (sized or len(waiters) > 1) and (seen or not (ended and ended.signal == "SIGABRT")):
        yield Finding(
            kind="missing_rank",
            severity="error",
            culprits=silent,
            waiting=sorted(waiters),
            locations=places,
            summary=sentence(
                f"{subject(waiters, 'timed out')} waiting{f' ({places[0].place})' if places else ''}, and "
                f"rank {silent[0]} did not"
            ),
            evidence=[
                f"The logs hold rank {silent[0]}'s output, and it has no time-out and no lost connection."
                + (" Its agent had to stop it." if ended and ended.stopped else "")
            ],
            advice="Find what that rank was doing. Under `elasticboard run` or `watch`, the verdict shows "
            "its line.",
        )


def left_early(scene: Scene, failed: dict[int, Failure]) -> Iterator[Finding]:
    """The ranks that failed only lost their connections, and the others had finished."""
    cut_off = {
        rank: item.error.frames for rank, item in failed.items() if item.error and not is_timeout(item.error)
    }
    if (
        failed
        and len(cut_off) == len(failed)
        and not unranked(scene)
        and (finding := uneven_end(scene, cut_off))
    ):
        left = [rank for rank in scene.round.exits if scene.has_left(rank)]
        fact = f"The agent lists no failure of {format_ranks(left)}, and stopped no such process."
        yield replace(finding, evidence=[fact], time=0.0)


def _peers(events: Sequence[WorkerRaised | ErrorPrinted]) -> list[str]:
    named = (found[1] or found[2] for item in events for found in _PEER.finditer(item.error.message))
    return list(dict.fromkeys(named))[:4]


def lost_contact(scene: Scene, failed: dict[int, Failure]) -> Iterator[Finding]:
    """Only effects were printed, so the cause is in another log, or in none."""
    events = [item for item in _last_words(scene) if is_effect(item.error)]
    if not events:
        return
    waiters, first, late = _waiters(scene, failed), events[0], any(is_timeout(item.error) for item in events)
    places = _waiting_places(scene, waiters) or _place(first)
    sides = sides_by(waiters, lambda rank: at(user_frame(error.frames)) if (error := waiters[rank]) else "")
    who = clauses(f"{format_ranks(ranks)}{place}" for place, ranks in sides.items())
    facts = [f"{first.read_from}: {first.error.headline}"]
    if peers := _peers(events):
        facts.append(f"The peer is given as {', '.join(peers)}. It may itself have been waiting for another.")
    facts.append("No log here shows a failure before that, so cannot tell which rank or link is at fault.")
    if silent := [rank for rank in range(scene.world_size) if rank not in waiters and waiters]:
        facts.append(f"There is no such error from {format_ranks(silent)}.")
    advice = "Read the other nodes' logs, and check whether one of them was killed."
    if late and len(sides) > 1:
        advice = (
            "They waited at different lines. Check that every rank makes the same calls in the same order."
        )
    yield Finding(
        kind="collective_timeout" if late and waiters else "communication_failed",
        severity="error",
        waiting=sorted(waiters),
        locations=places,
        summary=f"{'Timed out waiting for a peer' if late else 'Lost the connection to a peer'}: "
        f"{who or 'a process' + at(user_frame(first.error.frames))}.",
        evidence=facts,
        advice=advice,
        time=first.time,
    )

"""Hangs that are known only by the ranks' queues of operations.

No stack says what a rank does instead, so a rank is named only where the queues set it apart: it has not
issued what the others wait in and waits for nobody, or its record has stopped while its peers' went on.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from elasticboard.diagnosis import deadlocks
from elasticboard.diagnosis.mismatches import describe, mismatches
from elasticboard.diagnosis.phrases import at, sentence, sides_by, subject
from elasticboard.diagnosis.queues import Queues, named, needs_all, stream
from elasticboard.diagnosis.waits import Waits
from elasticboard.events import Finding
from elasticboard.events.imports import UNNAMED
from elasticboard.events.text import format_ranks

MOST_FACTS = 4


def _mismatch(queues: Queues) -> Iterator[Finding]:
    scene = queues.scene
    for mismatch in mismatches(scene, scene.stuck):
        if mismatch.first.backend == "gloo" or any(call.pending for call in mismatch.calls.values()):
            yield describe(scene, scene.stuck, mismatch, "Mismatched collective", "error")


def _singled_out(queues: Queues) -> Iterator[Finding]:
    behind, absent = queues.left_behind, queues.absent
    if 2 * len(absent) > queues.scene.world_size:  # as likely, the few made a call too many
        absent = {}
    if not behind and not absent:
        return
    culprits = sorted({*behind, *absent})
    waiting = [rank for rank in queues.waiters if rank not in culprits]
    parts = [
        f"{subject(behind, 'has', 'have')} stopped finishing operations that the peers have finished"
    ] * bool(behind)
    facts = list(behind.values())[:MOST_FACTS]
    sides = sides_by(absent, lambda rank: (named(absent[rank][0]), bool(queues.pending[rank])))
    for (what, open_transfers), ranks in list(sides.items())[:MOST_FACTS]:
        call, waiters = absent[ranks[0]]
        what = what if call.position else f"the counterpart of {named(call)}"
        state = "only transfers open, which the peers went past," if open_transfers else "nothing unfinished"
        facts.append(
            sentence(
                f"{subject(ranks, 'has', 'have')} {state} and never issued {what}, in which "
                f"{subject(waiters, 'waits', 'wait')}"
            )
        )
    if absent:
        call = absent[min(absent)][0]
        what = (
            f"{named(call)}{at(call.where)}"
            if len(sides) == 1 and call.position
            else "what the peers wait in"
        )
        parts.append(f"{format_ranks(absent)} never issued {what}")
    if any(call.backend == "gloo" for call, _ in absent.values()):
        facts.append("gloo records no send or receive, so a rank that waits in one looks idle.")
    if queues.unheard:
        facts.append(f"There is too little evidence to judge {format_ranks(queues.unheard)}.")
    advice = ["Look for a CUDA error in that rank's stderr, and for an Xid in `dmesg` on its host."] * bool(
        behind
    )
    advice += [
        "Read the stderr of the rank that never came. Under `elasticboard run` or `watch`, the verdict "
        "shows its line."
    ] * bool(absent)
    yield Finding(
        kind="missing_rank" if absent else "rank_left_behind",
        severity="error",
        culprits=culprits,
        waiting=waiting,
        locations=[
            *queues.places(sorted(behind), "oldest unfinished operation"),
            *queues.places(sorted(absent), "last recorded operation"),
            *queues.places(waiting, "waiting"),
        ],
        summary=sentence("; ".join(parts + [subject(waiting, "waits", "wait")] * bool(waiting))),
        evidence=facts,
        advice=" ".join(advice),
    )


def _cycle(queues: Queues) -> Iterator[Finding]:
    """A rank of which little is known seems to be missing from everything."""
    scene = queues.scene
    if not queues.unheard and all(seen.via == "dump" for seen in scene.stuck.values()):
        yield from (replace(item, severity="error") for item in deadlocks.wait_cycles(scene, Waits(scene)))


def proven(queues: Queues) -> Iterator[Finding]:
    yield from _mismatch(queues)
    yield from _singled_out(queues)
    yield from _cycle(queues)


def _unanswered(queues: Queues) -> Iterator[Finding]:
    """gloo retires a collective that has timed out, so a dump taken afterwards has nothing unfinished."""
    stuck = queues.whole
    for rank, seen in stuck.items():
        for call in seen.collectives[-1:]:
            reached = {
                peer: stuck[peer].positions.get(stream(call), 0)
                for peer in queues.members(rank, call)
                if peer in stuck
            }
            behind = [peer for peer, position in reached.items() if position < call.position]
            if behind and needs_all(call) and 2 * len(behind) <= len(reached):
                others = sorted(reached.keys() - set(behind))
                yield Finding(
                    kind="missing_rank",
                    severity="warning",
                    culprits=behind,
                    waiting=others,
                    locations=queues.places(behind, "last recorded operation")
                    + queues.places(others, "waiting"),
                    summary=sentence(
                        f"{subject(behind, 'has', 'have')} not issued {named(call)}, and "
                        f"{subject(others, 'has', 'have')}"
                    ),
                    evidence=[
                        "Nothing is unfinished: either that collective failed, or the dumps were taken at "
                        "different times."
                    ],
                    advice="Read that rank's stderr.",
                )
                return


def unexplained(queues: Queues) -> Iterator[Finding]:
    """Who waits in what, where nobody can be named."""
    waiters, absent = queues.waiters, queues.absent
    if not waiters:
        yield from _unanswered(queues)
        return
    timed_out = any(queues.scene.stuck[rank].via == "text" for rank in waiters)
    firsts = {(stream(call), call.position, call.op) for rank in waiters for call in queues.pending[rank][:1]}
    first = queues.pending[waiters[0]][0]
    kind, facts = "collective_timeout", ["Cannot tell from this evidence which rank or link is at fault."]
    advice = "Run it under `elasticboard run` or `watch`, which also take stacks."
    if absent:
        facts = [
            sentence(f"{subject(absent, 'has', 'have')} not issued that, and nothing unfinished"),
            "Cannot tell whether the many are stuck or the few made a call too many.",
        ]
        advice = (
            "Look for a collective in a branch that only some ranks take, or for loops of unequal length."
        )
    elif unheard := queues.unheard:
        facts.insert(
            0,
            f"They need {format_ranks(unheard)}, of which there is no full record. A rank that dies leaves "
            f"none.",
        )
        advice = f"Look at the stderr and the host of {format_ranks(unheard)} first."
    elif (
        len(firsts) == 1
        and first.position
        and first.op != UNNAMED
        and set(queues.members(waiters[0], first)) == set(waiters)
    ):
        kind = "transport_stall"
        facts.insert(
            0,
            f"All {len(waiters)} ranks that the files show in that group have issued it, and their calls "
            f"agree.",
        )
        advice = "Suspect the network or a GPU, not a rank: check links, NCCL_SOCKET_IFNAME and `dmesg`."
        if queues.scene.job.imported and not queues.scene.job.imported.sized:
            facts.append("The files do not state the world size, so a higher rank may be missing from it.")
            advice = (
                f"If the job has ranks above {max(waiters)}, look at those first. Otherwise check links, "
                "NCCL_SOCKET_IFNAME and `dmesg`."
            )
    yield Finding(
        kind=kind,
        # A dump may also be asked of a job that is well, with a collective under way.
        severity="error" if timed_out or absent or queues.unheard else "warning",
        waiting=waiters,
        locations=queues.places(waiters, "waiting"),
        summary=f"{'Timed out' if timed_out else 'Left waiting'}: {queues.waits_told()}.",
        evidence=facts,
        advice=advice,
    )

"""Crashes over data of the wrong size, where the rank that fails need not be the one at fault."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from elasticboard.diagnosis.mismatches import describe, mismatches
from elasticboard.diagnosis.phrases import (
    CANNOT_TELL,
    at,
    clauses,
    locations,
    outvoted,
    sentence,
    sides_by,
    subject,
)
from elasticboard.diagnosis.scene import Scene
from elasticboard.diagnosis.waits import in_blocking_call
from elasticboard.events import Error, Finding, user_frame
from elasticboard.events.text import format_ranks

_ADVICE = "Give the tensors matching shapes and dtypes on both sides."
_OWN_COUNT = re.compile(r"DDP expects same model across all ranks, but Rank \d+ has (\d+) params")
_UNLIKE_RANK_0 = re.compile(r"appears not to match \w+ of the same param in process 0")


def _oversized_message(scene: Scene, receiver: int) -> Finding | None:
    last = {rank: item.transfer for rank, item in scene.round.snapshots.items() if item.transfer}
    receive = last.get(receiver)
    send = last.get(sender := scene.launcher_rank(receive.peer)) if receive and receive.op == "recv" else None
    if not receive or not send or send.op != "send" or send.size <= receive.size:
        return None
    # The side at fault is the one whose size nobody has used before.
    known = {
        send.usual,
        receive.usual,
        *(item.size for rank, item in last.items() if rank not in (sender, receiver)),
    }
    odd = [rank for rank in (sender, receiver) if last[rank].size not in known]
    return Finding(
        kind="size_mismatch",
        severity="error",
        culprits=odd if len(odd) == 1 else [],
        locations=[
            *locations({sender: send.where}, "sends"),
            *locations({receiver: receive.where}, "receives"),
        ],
        summary=(
            f"Rank {sender} sent {send.size:,} bytes{at(send.where)}, "
            f"and rank {receiver} had room for {receive.size:,}{at(receive.where)}."
        ),
        evidence=[] if len(odd) == 1 else [CANNOT_TELL],
        advice=_ADVICE,
    )


def wrong_sizes(scene: Scene, aborted: list[int]) -> Finding | None:
    """gloo aborts the rank that receives too much."""
    snapshots = scene.round.snapshots
    waiting = [rank for rank in aborted if rank in snapshots and in_blocking_call(snapshots[rank])]
    on_gloo = [
        rank for rank in waiting if all(call.backend == "gloo" for call in snapshots[rank].collectives)
    ]
    if mismatch := next(mismatches(scene, snapshots, bool(aborted)), None):
        finding: Finding | None = describe(scene, snapshots, mismatch, "Mismatched collective", "error")
    else:
        finding = _oversized_message(scene, on_gloo[0]) if on_gloo else None
    if finding and aborted:
        fact = f"{subject(aborted, 'aborted')} on a message of the wrong size, which befalls the receiver"
        return replace(finding, evidence=[*finding.evidence, sentence(fact)])
    inside = [rank for rank in on_gloo if "/torch/distributed/" in snapshots[rank].frames[0].file]
    if finding or not inside:
        return finding
    return Finding(
        kind="size_mismatch",
        severity="error",
        locations=locations({rank: snapshots[rank].where for rank in inside}, "aborted here"),
        summary=sentence(f"{subject(inside, 'aborted')} while communicating{at(snapshots[inside[0]].where)}"),
        evidence=[
            "gloo aborts a rank that is sent more than it expects. Cannot tell who sent it; "
            "see the worker's stderr."
        ],
        advice=_ADVICE,
    )


def different_models(scene: Scene, errors: Mapping[int, Error | None]) -> Finding | None:
    """DDP compares each rank's model with rank 0's, so the others complain when rank 0's is the odd one."""
    raised = {rank: error for rank, error in errors.items() if error}
    counts = {rank: match[1] for rank, error in raised.items() if (match := _OWN_COUNT.search(error.message))}
    unlike = [rank for rank, error in raised.items() if _UNLIKE_RANK_0.search(error.message)]
    if counts:
        sides = sides_by(counts, counts.__getitem__)
        culprits = outvoted(sides.values())
        fact = sentence(
            clauses(f"{subject(ranks, 'has', 'have')} {count} parameters" for count, ranks in sides.items())
        )
    elif unlike:
        culprits = [0] if len(unlike) == scene.world_size - 1 > 1 else unlike if scene.world_size > 2 else []
        fact = sentence(f"{format_ranks(unlike)} found a parameter of another shape than rank 0's")
    else:
        return None
    where = user_frame(raised[min(counts or unlike)].frames)
    return Finding(
        kind="model_mismatch",
        severity="error",
        culprits=culprits,
        locations=locations(dict.fromkeys(culprits or raised, where)),
        summary=f"The ranks gave DDP different models{at(where)}"
        + (f": the odd one is on {format_ranks(culprits)}." if culprits else "."),
        evidence=[fact],
        advice="Build the model from settings that are the same on every rank, not from a rank's own data.",
    )

"""A rank's evidence, taken from inside. The keys are those of `elasticboard.events.Snapshot`."""

import re
import sys

from . import sampling, torch_compat
from .channel import Message
from .frames import Ownership, Place, in_torch, is_ours
from .progress import Progress
from .torch_compat import Entry

RECENT = 16  # finished collectives that are reported
MAX_PENDING = 64  # the oldest ones say the most
MAX_THREADS = 12
_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")  # NCCL's names, with ranks within the group


def _still_inside(entry: Entry, stack: list[Place]) -> bool:
    """Whether the thread is in the very call that issued the entry, at whichever of its lines."""
    issued = [place for place in entry.places if not is_ours(place[0])]
    return bool(issued) and in_torch(issued[0][0]) and issued[1:] == stack[1:] and issued[0][2] == stack[0][2]


def _global_rank(groups: dict[str, list[int]], group: str, peer: int) -> int:
    members = groups.get(group, ())
    return members[peer] if 0 <= peer < len(members) else -1


def collective(entry: Entry, stack: list[Place], groups: dict[str, list[int]], owner: Ownership) -> Message:
    caller = ""
    for file, _, function in entry.places:
        if owner.is_user(file):
            break
        if in_torch(file) and function not in ("wrapper", "inner") and not function.startswith("_"):
            caller = function
    named = _PEER.match(entry.op)
    return {
        "backend": entry.backend,
        "group": entry.group,
        "position": 0 if entry.p2p else entry.position,
        "op": named[1] if named else entry.op,
        "sizes": entry.sizes[:8],
        "dtypes": entry.dtypes[:8],
        "pending": entry.pending,
        "awaited": entry.pending and bool(stack) and _still_inside(entry, stack),
        "caller": caller,
        "where": owner.where(entry.places),
        "peer": _global_rank(groups, entry.group, int(named[2])) if named else None,
    }


def settle_coalesced(entries: list[Entry]) -> list[Entry]:
    """The parts of an NCCL batch never retire. They are done when the entry that closes the batch is."""
    settled, closing = [], {}
    for entry in reversed(entries):
        key = entry.backend, entry.group
        if entry.op == "coalesced":
            closing[key] = entry
            if entry.p2p:
                continue  # its parts name the peers
        elif (batch := closing.get(key)) and not batch.pending:
            entry = entry._replace(pending=False)
        settled.append(entry)
    return settled[::-1]


def _training_step(entries: list[Entry], owner: Ownership) -> list[Message]:
    """The user's frames around the latest backward pass. The monitor looks for the jumps in their loop."""
    backward = (entry for entry in entries[:-200:-1] if any(place[2] == "backward" for place in entry.places))
    places = step.places if (step := next(backward, entries[-1] if entries else None)) else []
    return owner.frames(place for place in places if owner.is_user(place[0]))


def _operations(progress: Progress, stack: list[Place], owner: Ownership) -> Message:
    entries, recorded_groups = torch_compat.entries()
    entries = [item for item in entries if (item.recorder, item.local_group) not in progress.retired_groups]
    entries = settle_coalesced(entries)
    groups = recorded_groups | progress.groups
    pending = [index for index, entry in enumerate(entries) if entry.pending][:MAX_PENDING]
    finished = [index for index, entry in enumerate(entries) if not entry.pending][-RECENT:]
    shown = [entries[index] for index in sorted(pending + finished)]
    transfers = list(progress.transfers.items())
    used = {entry.group for entry in shown} | {group for (group, _), _ in transfers}
    calls = [collective(entry, stack, groups, owner) for entry in shown]
    for call in calls:
        if call["awaited"]:
            call["root"] = torch_compat.root_of(sampling.blocked_frame(progress.steps.thread))
    found: Message = {
        "collectives": calls,
        "jumps": _training_step(entries, owner),
        "positions": {f"{entry.backend}:{entry.group}": entry.position for entry in entries if not entry.p2p},
        "groups": {name: groups[name] for name in used if name in groups},
        "transfers": [
            {"group": group, "peer": _global_rank(groups, group, peer), "sent": sent, "received": received}
            for (group, peer), (sent, received) in transfers
        ],
    }
    if last := progress.transfer:
        where = owner.frame(last.place) if last.place else None
        found["transfer"] = last._asdict() | {
            "peer": _global_rank(groups, last.group, last.peer),
            "where": where,
        }
    return found


def _thread_names() -> dict[int | None, str]:
    threading = sys.modules.get("threading")
    if not threading or not hasattr(threading, "enumerate"):  # not imported, or the script's own
        return {}
    return {thread.ident: thread.name for thread in threading.enumerate()}


def _handled(thread: int, owner: Ownership) -> Message | None:
    error = sampling.handled_exception(thread)
    return owner.error(error) if error else None


def take(progress: Progress, owner: Ownership, probe_thread: int = 0) -> Message:
    training, names = progress.steps.thread, _thread_names()
    stack = sampling.stack_of(training)
    stacks = [{"frames": owner.frames(stack), "thread": names.get(training, "")}]
    others = [thread for thread in sampling.threads() if thread not in (training, probe_thread)]
    for thread in others[:MAX_THREADS]:
        stacks.append({"frames": owner.frames(sampling.stack_of(thread)), "thread": names.get(thread, "")})
    operations: Message = {}
    with progress.harmless("recorded collectives"):
        operations = _operations(progress, stack, owner)
    return {
        "forwards": progress.forwards,
        "stacks": stacks,
        "error": _handled(training, owner),
        "evaluating": progress.steps.times.evaluating,
        "printed": progress.printed,
        "group_calls": list(progress.group_calls),
        "group_call_count": progress.group_call_count,
        "init": progress.init,
        "left_at": progress.left_at or None,
        **operations,
    }

"""Builds the ticks that the probe sends a few times a second, and times them."""

import functools
from time import monotonic
from typing import NamedTuple

from . import sampling
from .channel import Message
from .frames import Ownership, Place, in_torch
from .host_calls import HostCall, host_call
from .progress import Progress, totals

TICK = 0.23  # seconds, on average. Waking up is most of a tick's 0.4 ms, so this sets the probe's cost
# The share of TICK by which a gap is longer or shorter. No gap reaches 0.29 s, so a rank that waits a moment
# before it blocks with the GIL held has told its counters. It is no simple fraction, which would repeat.
DRIFT = 0.1873
INNER_FRAMES, OUTER_FRAMES = 2, 6  # of the user's, in a tick; the outer ones have the loops that matter


def _instant(number: int) -> float:
    """Returns the time of a tick. It drifts through a whole TICK and back, to sample every part of a step."""
    offset = abs(number * DRIFT % 2 - 1)
    return (number + offset) * TICK


def until_next_tick(now: float) -> float:
    """Returns the seconds to wait. They are uneven, so that samples do not fall into step with training.

    All ranks of a host tick at the same instants: they delay one step together instead of one each, and
    wake the monitor once.
    """
    slot = int(now / TICK)
    instants = map(_instant, range(slot - 1, slot + 3))
    return next(instant for instant in instants if instant > now + TICK / 16) - now


class _StackFacts(NamedTuple):
    user_frames: tuple[Place, ...]
    host_call: HostCall
    importing: bool
    exiting: bool
    out_of_inputs: bool


@functools.lru_cache(maxsize=256)
def _facts(stack: tuple[Place, ...], ownership: Ownership, _main: str) -> _StackFacts:
    """Returns what a stack shows. The script's folder is part of the key, since it is learned late."""
    own = tuple(place for place in stack if ownership.is_user(place[0]))
    if len(own) > INNER_FRAMES + OUTER_FRAMES:
        own = own[:INNER_FRAMES] + own[-OUTER_FRAMES:]
    importing = any(file.startswith("<frozen importlib") for file, _, _ in stack)
    exiting = any(function == "_shutdown" and file.endswith("/threading.py") for file, _, function in stack)
    out_of_inputs = any(
        function == "__exit__" and file.endswith("/distributed/algorithms/join.py")
        for file, _, function in stack
    )
    return _StackFacts(own, host_call(stack, ownership), importing, exiting, out_of_inputs)


def take_tick(progress: Progress, ownership: Ownership, saving_since: float) -> Message:
    """Returns a sample of the rank. The fields are those of `monitor.tick.Tick`."""
    steps, now = progress.steps, monotonic()
    places = tuple(sampling.stack_of(steps.thread))
    if not places and steps.thread != steps.main_thread:  # the thread that trained has ended
        steps.return_to_main_thread()
        places = tuple(sampling.stack_of(steps.thread))
    facts = _facts(places, ownership, ownership.main)
    # An optimizer that steps on autograd's thread has none of the user's frames.
    step_frames = (
        _facts(steps.stack, ownership, ownership.main).user_frames
        or _facts(progress.backward_passes.latest, ownership, ownership.main).user_frames
    )
    steps.stack_wanted = True
    counters = progress.counters()
    enqueued, completed = totals(counters)
    top, _, function = places[0] if places else ("", 0, "")
    # Sends put numbers of another sequence into the counters, so only their being equal means anything.
    current = (pair for group, pair in counters.items() if group not in progress.retired_groups)
    in_flight = any(issued != finished for issued, finished in current)
    pending = in_flight and "/utils/data/" not in top
    waiting = (
        top.endswith("distributed_c10d.py") or function == "_wait_batch_p2p" or (pending and in_torch(top))
    )
    return {
        "type": "tick",
        "time": now,
        "step": steps.count,
        "skipped": steps.skipped,
        "skipped_in_a_row": steps.skipped_in_a_row,
        "first_step": steps.times.first_step,
        "last_step": steps.times.last_step,
        "training": steps.times.training,
        "saves": steps.times.saves + (now - saving_since if saving_since else 0.0),
        "paused": bool(saving_since) or steps.times.is_paused(now),
        "enqueued": enqueued,
        "completed": completed,
        "calls": progress.calls,
        "forwards": progress.forwards,
        "stack": hash(places),
        "user_frames": facts.user_frames,
        "step_frames": step_frames if steps.count or progress.replays else (),
        "thread_id": steps.native_thread,
        "waiting": waiting,
        "in_flight": in_flight,
        "host_call": facts.host_call,
        "evaluating": steps.in_eval_mode,
        "importing": facts.importing,
        "exiting": facts.exiting,
        "out_of_inputs": facts.out_of_inputs,
        "joining": bool(progress.init and not progress.init["done"]),
        "backwards": progress.backwards,
        "replays": progress.replays,
        "asynchronous": progress.asynchronous,
        "gpu_timed": progress.gpu_timed,
        "blocking_wait": progress.blocking_wait,
        "counters": progress.by_group_name(counters),
    }

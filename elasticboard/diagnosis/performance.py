"""Jobs that run, but badly: a rank that holds the others back, steps with no gradient sync or no effect."""

from collections.abc import Iterator
from statistics import median

from elasticboard.diagnosis.phrases import at, locations, sentence, some_but_not_all, subject
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Finding
from elasticboard.events.text import format_duration, format_ranks
from elasticboard.state import job_step

HARDLY_WAITS = 0.2  # the share of a rank's time
CHANCE = 2.2  # over the root of the number of samples: a gap between two shares that is no accident
NOTICEABLE = 0.03  # seconds a step; less is the scheduler's doing
UNSYNCED_STEPS = 20
UNSYNCED_SECONDS = 1.5
SKIPPED_STEPS = 25  # in a row; GradScaler halves its scale at each, and 16 take the first scale down to 1


def stragglers(scene: Scene) -> Iterator[Finding]:
    shares = {rank: pulse.waiting for rank, pulse in scene.pulses.items() if pulse.waiting is not None}
    slow = sorted(
        rank
        for rank, share in shares.items()
        if share <= HARDLY_WAITS and scene.pulses[rank].unsynced < UNSYNCED_STEPS
    )
    if not slow:
        return
    floor = median(shares[rank] for rank in slow)
    needed = {rank: floor + CHANCE / max(scene.pulses[rank].samples, 16) ** 0.5 for rank in shares}
    waiting = sorted(rank for rank, share in shares.items() if share >= needed[rank] and share > HARDLY_WAITS)
    if len(slow) > len(waiting) or len(slow) + len(waiting) < 0.9 * scene.world_size:
        return
    share = median(shares[rank] for rank in waiting) - max(shares[rank] for rank in slow)
    step_time = median(scene.pulses[rank].step_time for rank in waiting)
    if share * step_time < NOTICEABLE:
        return
    yield Finding(
        kind="straggler",
        severity="warning",
        culprits=slow,
        waiting=waiting,
        locations=locations(
            {rank: scene.pulses[rank].busy_at for rank in slow}, "spends most of its time here"
        ),
        summary=sentence(
            f"{subject(slow, 'is', 'are')} slow{at(scene.pulses[slow[0]].busy_at)}: {format_ranks(waiting)} "
            f"{'waits' if len(waiting) == 1 else 'wait'} about {format_duration(share * step_time)} of each "
            f"{format_duration(step_time)} step"
        ),
        evidence=[f"That costs about {share:.0%} of the job's time, by samples of the last few steps."],
        advice=(
            "Speed up that line, spread its work over all ranks, or replace the node if its hardware is slow."
        ),
        time=max(pulse.time for pulse in scene.round.pulses.values()) - 5,
    )


def unsynced_steps(scene: Scene) -> Iterator[Finding]:
    config = scene.job.config
    if scene.world_size < 2 or (
        config and config.env.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
    ):  # it freezes the counters
        return
    alone = {
        rank: pulse
        for rank, pulse in scene.pulses.items()
        if pulse.unsynced >= UNSYNCED_STEPS
        and pulse.unsynced * pulse.step_time >= UNSYNCED_SECONDS
        and pulse.issued > pulse.step
    }
    # Nodes pulse at different moments, so a rank that is nearly there is not told apart from the rest.
    drifting = [rank for rank, pulse in scene.pulses.items() if pulse.unsynced >= UNSYNCED_STEPS / 4]
    if not alone or any(rank not in scene.pulses for rank in range(scene.world_size)):
        return
    pulse = alone[min(alone)]
    since = pulse.step - pulse.unsynced
    yield Finding(
        kind="no_gradient_sync",
        severity="warning",
        culprits=some_but_not_all(drifting, scene.world_size),
        summary=sentence(
            f"{subject(drifting, 'has', 'have')} made {pulse.unsynced:,} optimizer steps without a "
            "gradient sync, so the replicas may be drifting apart"
        ),
        evidence=[
            f"The last one came at about step {since:,}. "
            "Local SGD and CUDA graphs look the same and are fine."
        ],
        advice="Call the DDP wrapper and not `model.module`, and check that `no_sync()` ends.",
        time=max(item.time for item in scene.round.pulses.values()) - pulse.unsynced * pulse.step_time,
    )


def skipped_steps(scene: Scene) -> Iterator[Finding]:
    """GradScaler has skipped so many steps in a row that no smaller scale will help."""
    ranks = [rank for rank, pulse in scene.pulses.items() if pulse.skipped_in_a_row >= SKIPPED_STEPS]
    if not ranks:
        return
    pulse = scene.pulses[min(ranks)]
    last_update = job_step(scene.job, scene.round, pulse.step - pulse.skipped_in_a_row)
    yield Finding(
        kind="steps_skipped",
        severity="warning",
        summary=f"GradScaler has skipped the last {pulse.skipped_in_a_row:,} steps, "
        f"so the weights have not changed since step {last_update:,}.",
        evidence=[f"The gradients had an infinity or NaN in {pulse.skipped:,} of {pulse.step:,} steps."],
        advice="No smaller scale has helped, so look for a NaN in the loss, the inputs or the weights.",
        time=max(item.time for item in scene.round.pulses.values())
        - pulse.skipped_in_a_row * pulse.step_time,
    )

"""The one table of rules.

Its order is the only place that holds priority: see "Adding a rule" in the manual.
"""

from elasticboard.diagnosis.evidence.model import Capability
from elasticboard.diagnosis.rules.checkpoints import conflict, disagreement, ignored, incomplete, unreadable
from elasticboard.diagnosis.rules.cluster import (
    bad_nodes,
    clocks,
    idle_launcher,
    inconclusive,
    launcher_messages,
    node_lost,
    rendezvous,
    scheduler,
    startup,
)
from elasticboard.diagnosis.rules.crashes import (
    caught_exception,
    exception_without_exit,
    failed_check,
    hardware_error,
    known_line,
    late_rank,
    lost_connection,
    model_mismatch,
    printed_exception,
    size_mismatch,
    unique_id,
    worker_failure,
)
from elasticboard.diagnosis.rules.hangs import (
    all_polling,
    collective_mismatch,
    different_calls,
    exit_blocked,
    gpu_stalled,
    group_mismatch,
    left_waiting,
    library_report,
    livelock,
    logged_hang,
    missing_rank,
    no_progress,
    rank_exited,
    rank_left_behind,
    shared_group,
    tag_mismatch,
    transport_stall,
    wait_cycle,
)
from elasticboard.diagnosis.rules.health import (
    disk_space,
    gpu_degraded,
    gpu_fault,
    host_memory,
    memory_growth,
    ports,
    storage_silent,
)
from elasticboard.diagnosis.rules.performance import no_gradient_sync, steps_skipped, straggler
from elasticboard.diagnosis.rules.rule import JobRule, Rule
from elasticboard.diagnosis.rules.silent import (
    drifting_replicas,
    learning_rates,
    loss_jump,
    not_finite,
    same_batches,
    unchanging_weights,
)

QUEUES = Capability.QUEUES
STACKS = Capability.STACKS
PROGRESS = Capability.PROGRESS
AGENTS = Capability.AGENTS
MESSAGES = Capability.MESSAGES

RULES: tuple[Rule | JobRule, ...] = (
    # A round's cause is the first finding of these rules. Proof of a hardware fault outranks all else.
    Rule(gpu_fault.check, AGENTS, reads_outline=True),
    Rule(hardware_error.check),
    # Hangs that are proven, and explain whatever failed afterwards.
    Rule(startup.stuck, STACKS),
    Rule(failed_check.rank_beyond_world, MESSAGES),
    Rule(failed_check.oversized_message, MESSAGES),
    Rule(failed_check.different_fingerprints, MESSAGES),
    Rule(shared_group.check, QUEUES),
    Rule(collective_mismatch.deadlock, QUEUES),
    Rule(group_mismatch.check, QUEUES | STACKS),
    Rule(tag_mismatch.check, QUEUES | STACKS),
    Rule(wait_cycle.proven, QUEUES | STACKS),
    Rule(rank_exited.others_wait, QUEUES | STACKS),
    Rule(exception_without_exit.check, QUEUES | STACKS),
    Rule(logged_hang.acted_on, AGENTS),
    # Failures, those that know the reason before those that know only the symptom.
    Rule(node_lost.check, AGENTS, reads_outline=True),
    Rule(startup.failed, STACKS),
    Rule(size_mismatch.check, QUEUES),
    Rule(model_mismatch.check),
    Rule(incomplete.failed_resume, PROGRESS),
    Rule(unreadable.check, PROGRESS),
    Rule(known_line.ended_by_scheduler, MESSAGES),
    Rule(worker_failure.check),
    Rule(printed_exception.fatal, MESSAGES),
    Rule(known_line.cause, MESSAGES),
    Rule(rank_exited.others_failed),
    Rule(incomplete.abandoned_save, PROGRESS),
    # Waits that are not proven to be hangs, the most specific first.
    Rule(library_report.check, MESSAGES),
    Rule(rank_left_behind.check, QUEUES),
    Rule(exit_blocked.check, STACKS),
    Rule(missing_rank.check, STACKS),
    Rule(gpu_stalled.check, QUEUES),
    Rule(wait_cycle.likely, QUEUES),
    Rule(transport_stall.check, QUEUES | STACKS),
    Rule(different_calls.check, STACKS),
    Rule(all_polling.check, PROGRESS),
    Rule(livelock.check, PROGRESS),
    Rule(no_progress.check, STACKS),
    # Only effects are known.
    Rule(logged_hang.timed_out, AGENTS),
    Rule(late_rank.by_stacks, STACKS),
    Rule(unique_id.check, MESSAGES),
    Rule(late_rank.by_silence, MESSAGES),
    Rule(left_waiting.unfinished, MESSAGES),
    Rule(left_waiting.unanswered, MESSAGES),
    Rule(launcher_messages.killed_worker, MESSAGES),
    Rule(lost_connection.observed, AGENTS),
    Rule(lost_connection.printed, MESSAGES),
    Rule(launcher_messages.last_resort, MESSAGES),
    Rule(logged_hang.stopped, AGENTS),
    # What is wrong although the job may run.
    Rule(startup.own_world, STACKS, "advisory"),
    Rule(caught_exception.check, PROGRESS, "advisory"),
    Rule(collective_mismatch.completed, PROGRESS, "advisory"),
    Rule(conflict.check, PROGRESS, "advisory"),
    Rule(disagreement.check, PROGRESS, "advisory"),
    Rule(ignored.check, PROGRESS, "advisory"),
    Rule(not_finite.check, PROGRESS, "advisory"),
    Rule(steps_skipped.check, PROGRESS, "advisory"),
    Rule(learning_rates.check, PROGRESS, "advisory"),
    Rule(drifting_replicas.check, PROGRESS, "advisory"),
    Rule(unchanging_weights.check, PROGRESS, "advisory"),
    Rule(loss_jump.check, PROGRESS, "advisory"),
    Rule(same_batches.check, PROGRESS, "advisory"),
    Rule(no_gradient_sync.check, PROGRESS, "advisory"),
    Rule(straggler.check, PROGRESS, "advisory"),
    Rule(gpu_fault.survived, AGENTS, "advisory"),
    Rule(gpu_degraded.check, PROGRESS, "advisory"),
    Rule(ports.check, PROGRESS, "advisory"),
    Rule(host_memory.check, PROGRESS, "advisory"),
    Rule(memory_growth.check, PROGRESS, "advisory"),
    Rule(disk_space.check, PROGRESS, "advisory"),
    Rule(storage_silent.check, PROGRESS, "advisory"),
    Rule(launcher_messages.agent_trouble, MESSAGES, "advisory"),
    Rule(known_line.beside_cause, MESSAGES, "advisory"),
    Rule(printed_exception.survived, MESSAGES, "advisory"),
    # Where nothing else was found.
    Rule(known_line.notice, MESSAGES, "fallback"),
    Rule(inconclusive.check, MESSAGES, "fallback"),
    # What lies between or outside the rounds.
    JobRule(rendezvous.waiting_nodes, AGENTS),
    JobRule(rendezvous.late_master, AGENTS),
    JobRule(idle_launcher.check, AGENTS),
    JobRule(scheduler.check, AGENTS),
    JobRule(rendezvous.failed_agents, AGENTS),
    JobRule(gpu_fault.without_workers, AGENTS),
    JobRule(bad_nodes.check, AGENTS),
    JobRule(clocks.check, AGENTS),
)

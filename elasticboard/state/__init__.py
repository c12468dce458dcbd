"""Builds a `Job` from events and pulses. It does no I/O and reads no clock: `now` is an argument."""

from elasticboard.state.accounting import TimeSplit, goodput, time_split
from elasticboard.state.checkpoint_sets import (
    CheckpointSet,
    checkpoint_sets,
    last_good_checkpoint,
    unsaved_work,
    work_at_risk,
)
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.commands import (
    RESTARTING_ANYWAY,
    answered_by_launcher,
    exclusion_refusal,
    needs_workers,
    node_range,
    refusal,
    restarts_anyway,
    result_of,
    scale_moves,
    unavailable,
)
from elasticboard.state.curves import Curve, Curves, Point
from elasticboard.state.exclusions import excluded_nodes, kept_nodes
from elasticboard.state.freezes import frozen_nodes
from elasticboard.state.health import (
    HealthReading,
    gpu_devices,
    hardware_faults,
    health_history,
    latest_health,
    open_notices,
)
from elasticboard.state.incidents import Incident, incidents
from elasticboard.state.job import Job
from elasticboard.state.measurements import recent_tables, recent_values
from elasticboard.state.nodes import RUNNING, NodeState, WriterState
from elasticboard.state.profiles import profile_progress, profile_refusal, saved_profiles
from elasticboard.state.rounds import Round, Stall
from elasticboard.state.save_interval import SaveInterval, save_interval
from elasticboard.state.saving import just_in_time_saves, save_for, save_registration
from elasticboard.state.scheduling import (
    absent_nodes,
    has_supervisor,
    is_scheduled,
    queued_nodes,
    scheduled_nodes,
    scheduler_outage,
)
from elasticboard.state.steps import (
    current_step,
    job_step,
    rank_lags,
    rank_steps,
    skipped_steps,
    step_offsets,
    step_rate,
)

Life = WriterState  # its name in earlier releases

__all__ = [
    "RESTARTING_ANYWAY",
    "RUNNING",
    "Checkpoint",
    "CheckpointSet",
    "Curve",
    "Curves",
    "HealthReading",
    "Incident",
    "Job",
    "Life",
    "NodeState",
    "Point",
    "Round",
    "SaveInterval",
    "Stall",
    "TimeSplit",
    "WriterState",
    "absent_nodes",
    "answered_by_launcher",
    "checkpoint_sets",
    "current_step",
    "excluded_nodes",
    "exclusion_refusal",
    "frozen_nodes",
    "goodput",
    "gpu_devices",
    "hardware_faults",
    "has_supervisor",
    "health_history",
    "incidents",
    "is_scheduled",
    "job_step",
    "just_in_time_saves",
    "kept_nodes",
    "last_good_checkpoint",
    "latest_health",
    "needs_workers",
    "node_range",
    "open_notices",
    "profile_progress",
    "profile_refusal",
    "queued_nodes",
    "rank_lags",
    "rank_steps",
    "recent_tables",
    "recent_values",
    "refusal",
    "restarts_anyway",
    "result_of",
    "save_for",
    "save_interval",
    "save_registration",
    "saved_profiles",
    "scale_moves",
    "scheduled_nodes",
    "scheduler_outage",
    "skipped_steps",
    "step_offsets",
    "step_rate",
    "time_split",
    "unavailable",
    "unsaved_work",
    "work_at_risk",
]

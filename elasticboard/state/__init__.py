"""Fold events and pulses into a job. No I/O and no clock: `now` is an argument."""

from elasticboard.state.accounting import (
    Incident,
    current_step,
    goodput,
    incidents,
    last_good_checkpoint,
    step_offsets,
    step_rate,
)
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.commands import (
    RESTARTING_ANYWAY,
    answered_by_launcher,
    needs_workers,
    node_range,
    refusal,
    restarts_anyway,
    result_of,
    scale_moves,
    unavailable,
)
from elasticboard.state.freezes import frozen_nodes
from elasticboard.state.job import Job
from elasticboard.state.nodes import Life, NodeState
from elasticboard.state.rounds import Round, Stall

__all__ = [
    "RESTARTING_ANYWAY",
    "Checkpoint",
    "Incident",
    "Job",
    "Life",
    "NodeState",
    "Round",
    "Stall",
    "answered_by_launcher",
    "current_step",
    "frozen_nodes",
    "goodput",
    "incidents",
    "last_good_checkpoint",
    "needs_workers",
    "node_range",
    "refusal",
    "restarts_anyway",
    "result_of",
    "scale_moves",
    "step_offsets",
    "step_rate",
    "unavailable",
]

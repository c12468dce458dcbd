"""Says why one job is slower than another, and what differs between them. It does no I/O of its own."""

from elasticboard.comparison.jobs import Observed, compare_jobs, compare_moments
from elasticboard.comparison.result import Comparison, Difference, Estimate, Figures, Reason, SlowRanks

__all__ = [
    "Comparison",
    "Difference",
    "Estimate",
    "Figures",
    "Observed",
    "Reason",
    "SlowRanks",
    "compare_jobs",
    "compare_moments",
]

"""Provides what a training script may call. It does nothing without a probe, and imports nothing heavy."""

from elasticboard.in_script.saving import on_save
from elasticboard.in_script.values import LEFT_PREFIX, LONGEST_NAME, left_by_compiled_code, log

__all__ = ["LEFT_PREFIX", "LONGEST_NAME", "left_by_compiled_code", "log", "on_save"]

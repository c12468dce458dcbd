"""Runs clusters. A supervisor starts agents on this machine or through a scheduler, and outlives them."""

from elasticboard.launcher.cluster import Cluster, LaunchError
from elasticboard.launcher.demo import DEFAULT_SCENARIO, scenario_plan
from elasticboard.launcher.plan import Plan

__all__ = ["DEFAULT_SCENARIO", "Cluster", "LaunchError", "Plan", "scenario_plan"]

"""Collects what this node's probes send, and writes it to the log. It knows nothing of the agent."""

from agent_plugin.monitor.node import EVIDENCE_DEADLINE, NodeMonitor

__all__ = ["EVIDENCE_DEADLINE", "NodeMonitor"]

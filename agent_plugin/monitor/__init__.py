"""The node monitor: collects from this node's probes and writes the log. It knows nothing of the agent."""

from agent_plugin.monitor.node import EVIDENCE_DEADLINE, NodeMonitor

__all__ = ["EVIDENCE_DEADLINE", "NodeMonitor"]

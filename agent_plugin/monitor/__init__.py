"""The node monitor: collects from this node's probes and writes the log. It knows nothing of the agent."""

from agent_plugin.monitor.node import NodeMonitor

__all__ = ["NodeMonitor"]

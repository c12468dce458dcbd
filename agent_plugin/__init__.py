"""What runs on a training node: the agent, the node monitor and the probe."""

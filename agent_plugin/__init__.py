"""What runs on a training node: the agent, the node monitor and the probe."""

__path__.append(f"{__path__[0]}/old_names")

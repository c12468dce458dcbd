"""The agent's use of torch's private names, which differ between versions."""

"""Services of the operating system that the agent and the launcher both need."""

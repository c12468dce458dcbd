"""The agent's main loop, and how it starts, judges and stops its workers."""

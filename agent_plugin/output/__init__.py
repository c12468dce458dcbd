"""Keeps what workers print, on its way to where it would have gone anyway. See docs/output.md.

`client.py` is the agent's side. The other modules run in the relay, a process of its own that uses the
standard library only, so that it is small, starts at once, and goes on while the agent is stopped.
"""

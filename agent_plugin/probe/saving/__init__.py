"""Calls the function that the script has given to `eb.on_save`, when the agent orders a save.

Nothing here is patched in until the script registers a function. `agent_plugin/saving/` is the agent's side.
"""

"""Lets the agents agree on which ranks call the function given to `eb.on_save`, and when."""

from agent_plugin.saving.round import RoundSaves
from agent_plugin.saving.series import SaveSettings

__all__ = ["RoundSaves", "SaveSettings"]

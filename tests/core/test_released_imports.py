"""Modules that have moved since the release can still be imported by their old names."""

import importlib

import pytest

RELEASED = {
    "elasticboard.feed": "Feed",
    "elasticboard.following": "Follower",
    "elasticboard.inbox": "Inbox",
    "elasticboard.reaper": "Reaper",
    "elasticboard.sources": "open_source",
    "elasticboard.stderr": "warn",
    "agent_plugin.agent": "BoardAgent",
    "agent_plugin.commands": "Commands",
    "agent_plugin.entry": "main",
    "agent_plugin.environment": "RECORDED_VARIABLES",
    "agent_plugin.flags": "add_shared",
    "agent_plugin.identity": "node_name",
    "agent_plugin.moved": "Unsupported",
    "agent_plugin.reporter": "Reporter",
    "agent_plugin.run": "main",
    "agent_plugin.spares": "Spares",
    "agent_plugin.torch_compat": "require_agent",
    "agent_plugin.workers": "Workers",
}


@pytest.mark.parametrize(("old_name", "member"), RELEASED.items())
def test_old_name_gives_the_moved_module_itself(old_name, member):
    module = importlib.import_module(old_name)
    assert module is importlib.import_module(module.__name__)
    assert "old_names" not in module.__file__
    assert hasattr(module, member)

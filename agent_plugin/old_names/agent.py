import sys

from agent_plugin.supervision import agent

sys.modules[__name__] = agent

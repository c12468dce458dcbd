import sys

from agent_plugin.supervision import commands

sys.modules[__name__] = commands

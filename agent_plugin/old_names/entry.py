import sys

from agent_plugin.startup import entry

sys.modules[__name__] = entry

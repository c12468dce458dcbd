import sys

from agent_plugin.compat import required_names

sys.modules[__name__] = required_names

import sys

from agent_plugin.startup import flags

sys.modules[__name__] = flags

import sys

from agent_plugin.startup import environment

sys.modules[__name__] = environment

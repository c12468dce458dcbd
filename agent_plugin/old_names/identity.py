import sys

from agent_plugin.startup import identity

sys.modules[__name__] = identity

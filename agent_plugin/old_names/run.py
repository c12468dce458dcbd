import sys

from agent_plugin.startup import run

sys.modules[__name__] = run

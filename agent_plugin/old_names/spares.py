import sys

from agent_plugin.supervision import spares

sys.modules[__name__] = spares

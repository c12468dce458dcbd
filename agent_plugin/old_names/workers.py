import sys

from agent_plugin.supervision import workers

sys.modules[__name__] = workers

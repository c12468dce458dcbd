import sys

from agent_plugin.reporting import reporter

sys.modules[__name__] = reporter

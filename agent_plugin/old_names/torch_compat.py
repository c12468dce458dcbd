import sys

from agent_plugin.compat import torch_compat

sys.modules[__name__] = torch_compat

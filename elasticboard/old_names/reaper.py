import sys

from elasticboard.system import reaper

sys.modules[__name__] = reaper

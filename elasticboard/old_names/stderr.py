import sys

from elasticboard.system import stderr

sys.modules[__name__] = stderr

import sys

from elasticboard.reading import following

sys.modules[__name__] = following

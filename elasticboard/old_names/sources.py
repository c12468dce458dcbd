import sys

from elasticboard.reading import sources

sys.modules[__name__] = sources

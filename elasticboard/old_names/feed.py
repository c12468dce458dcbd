import sys

from elasticboard.reading import feed

sys.modules[__name__] = feed

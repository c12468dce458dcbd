import sys

from elasticboard.log import inbox

sys.modules[__name__] = inbox

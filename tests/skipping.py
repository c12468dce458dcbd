import os

import pytest


def skip_outside_ci(reason):
    """Skips a test for which this machine lacks something. In CI, which skips nothing, it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

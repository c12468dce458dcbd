"""Values of the flags that `run`, `watch` and `attach` share."""

import argparse
import contextlib
import math


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")

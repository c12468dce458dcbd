"""Catches the monitor's own failures, so that they cannot harm training. Each is counted, and told once."""

import contextlib
import traceback
from collections.abc import Iterator

from elasticboard.log import Recorder
from elasticboard.system.stderr import warn

_told: set[str] = set()


@contextlib.contextmanager
def harmless(recorder: Recorder, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        recorder.dropped += 1
        if what not in _told:
            _told.add(what)
            place = traceback.extract_tb(error.__traceback__)[-1]
            warn(
                f"Cannot {what}: {type(error).__name__}: {error} "
                f"({place.filename}:{place.lineno}). Training goes on."
            )

"""Opens a job that is named by one word: its id in a log, or a path."""

import os

from elasticboard.reading.feed import Feed, Moment
from elasticboard.reading.sources import Sources


def open_named(name: str | os.PathLike[str], source: Sources | None = None) -> Moment:
    """Reads the job with this id or start of an id. A path is a job's folder, or a log for its newest."""
    name = os.fspath(name)
    is_path = os.sep in name or (source is None and os.path.isdir(name))
    moment = (Feed.open(name) if is_path else Feed.open(source, name)).refresh()
    moment.require_readable()
    return moment

"""What a view says, with no browser."""

import html
import re

from elasticboard.views.board import VIEWS
from elasticboard.views.scene import Focus, Scene


def scene_of(moment, locked="", **focus):
    return Scene(moment, moment, Focus(**focus), locked)


def markup(moment, view, **focus):
    return VIEWS[view](scene_of(moment, view=view, **focus))


def words(fragment):
    """Without tags and signs."""
    return " ".join(html.unescape(re.sub(r"<i .*?</i>|<[^>]*>", " ", fragment)).split())


def text(moment, view, **focus):
    return words(markup(moment, view, **focus))

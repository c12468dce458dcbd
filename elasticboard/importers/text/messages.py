"""Keeps a table of one-line messages, each with a phrase that marks it, a pattern and a handler."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from elasticboard.importers.text.attempts import Origin, Writer
from elasticboard.importers.text.prefixes import Line

Handler = TypeVar("Handler", bound=Callable[[Writer, re.Match[str], Line, Origin], None])


@dataclass(frozen=True, eq=False)
class Message:
    """One kind of line that is recognised."""

    clue: str  # a quick test; text without any clue is skipped in bulk
    pattern: re.Pattern[str]
    apply: Callable[[Writer, re.Match[str], Line, Origin], None]
    follows: bool  # it only occurs shortly after another message, so its clue need not be searched for
    routine: bool  # a healthy job prints it often, so the lines after it are not read in full


class Messages(list[Message]):
    """A list of messages, filled by decorating their handlers with `on`."""

    def on(
        self, clue: str, pattern: str, follows: bool = False, routine: bool = False
    ) -> Callable[[Handler], Handler]:
        """Returns a decorator that registers a handler for lines that have `clue` and match `pattern`."""

        def register(apply: Handler) -> Handler:
            self.append(Message(clue, re.compile(pattern, re.A), apply, follows, routine))
            return apply

        return register

"""Searches the events for the events view. An event must fit every term."""

import re
import time
from collections.abc import Callable

from elasticboard.events import Event
from elasticboard.views.parts import clock

Test = Callable[[Event, str], bool]  # takes an event and its `searchable` text

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TERM = re.compile(
    rf"""
      (?: ranks?\s*(?P<rank>\d{{1,9}}),?
        | (?:v|version\s*|round\s*)(?P<version>\d{{1,9}})
        | (?P<clock>\d{{1,2}}:\d{{0,2}}(?::\d{{0,2}})?)
        | (?P<date>\d{{4}}-\d\d-\d\d)
        | (?P<month>{_MONTHS})\s+(?P<day>\d{{1,2}})
      )(?!\S)
    | \S+
    """,
    re.VERBOSE,
)
_RANK_LISTS = re.compile(r"\brank (\d+)\b|\branks (\d+(?:-\d+)?(?:, \d+(?:-\d+)?)*)\b")


def searchable(event: Event) -> str:
    """Returns what an event's row says, in lower case."""
    return f"{event.node or 'launcher'} {event.kind} {event.describe()}".casefold()


def _is_about(rank: int, event: Event, text: str) -> bool:
    """Whether it is that rank's own event, or names the rank, alone or in a list such as `0, 2-63`."""
    if getattr(event, "rank", None) == rank:
        return True
    for alone, listed in _RANK_LISTS.findall(text):
        for run in (alone or listed).split(", "):
            first, _, last = run.partition("-")
            if len(run) < 20 and int(first) <= rank <= int(last or first):
                return True
    return False


def _word(word: str) -> Test:
    """Returns a test for a word. A number counts whole, so `node-1` does not find `node-10`."""
    start = r"(?<!\d)" if word[0].isdecimal() else ""
    end = r"(?!\d)" if word[-1].isdecimal() else ""
    pattern = re.compile(start + re.escape(word) + end)
    return lambda event, text: bool(pattern.search(text))


def _local(event: Event, layout: str) -> str:
    return time.strftime(layout, time.localtime(event.time)).casefold()


def _test(term: re.Match[str]) -> Test:
    if term["rank"]:
        return lambda event, text: _is_about(int(term["rank"]), event, text)
    if term["version"]:
        return lambda event, text: event.round == int(term["version"])
    if term["clock"]:
        hours, _, rest = term["clock"].partition(":")
        return lambda event, text: clock(event.time).startswith(f"{hours:0>2}:{rest}")
    if term["date"]:
        return lambda event, text: _local(event, "%Y-%m-%d") == term["date"]
    if term["month"]:
        return lambda event, text: _local(event, "%b %d") == f"{term['month']} {term['day']:0>2}"
    return _word(term[0])


def search(events: list[Event], query: str) -> list[Event]:
    """Returns the events that fit every term of the query.

    Terms are words, `rank 1`, `v2` or `version 2`, the start of a time such as `14:05`, and dates.
    """
    tests = [_test(term) for term in _TERM.finditer(query.casefold())]
    if not tests:
        return events
    texts = zip(events, map(searchable, events), strict=True)
    return [event for event, text in texts if all(test(event, text) for test in tests)]

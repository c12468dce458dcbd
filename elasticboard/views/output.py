"""What workers have printed: the last lines of each rank, or one rank's whole output, with a search."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from functools import cached_property

from elasticboard.events import Finding
from elasticboard.events.text import plural
from elasticboard.log import LogError
from elasticboard.log.output import Line, Part
from elasticboard.reading.output import Budget, Position, Words, tail_lines, tails
from elasticboard.state import Round
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import card, clock, empty, goes_to, link, page_start, pager, pill
from elasticboard.views.scene import Scene
from elasticboard.views.stack import exception

VERSIONS = 100  # in the menu; links lead to older ones
RANKS = 8  # on one page
PREVIEW_LINES = 40  # lines for each rank where several ranks are shown
PAGE = 300  # lines of a rank that is shown alone, or has failed and is in a report
CONTEXT = 15  # lines after a match that was clicked
CHARACTERS = 2_000  # of one line
SEARCH_SECONDS = 0.4  # for one picture; the next goes on where it has stopped
SEARCHING = "data-searching"  # marks a picture whose search is not done
_NONE = "Nothing was printed, or this job's output is not stored."
_TAILS_ONLY = "This log has only the last 2 kB of each rank's output."


class _RoundOutput:
    """One round's output, or one rank's in it, as a scene may show it."""

    def __init__(self, scene: Scene, round: Round, rank: int | None = None, search: str = "") -> None:
        self._scene, self._round = scene, round
        self._pages = scene.moment.output
        self.search = Words(search.lower()) if search else None
        self.budget = Budget(SEARCH_SECONDS)
        self.parts: dict[int, list[Part]] = {}
        self.problem = ""
        try:
            self.parts = self._pages.folder.parts(round.number, rank) if self._pages.folder else {}
        except LogError as error:
            self.problem = str(error)

    @cached_property
    def tails(self) -> dict[int, tuple[float, str]]:
        return tails(self._round)

    def last(self, rank: int, count: int, end: Position | None = None) -> list[Line]:
        """Returns the last lines before a position that match the search, in their order."""
        lines: Iterator[Line] = iter(())
        if rank in self.parts:
            parts = self.parts[rank]
            if self._scene.replaying:
                parts = list(itertools.takewhile(lambda part: part.began() <= self._scene.now, parts))
            lines = self._pages.before(parts, end, self.search, self.budget)
        elif rank in self.tails:
            undated = 0.0, self.tails[rank][1]  # a tail does not tell when each line was printed
            lines = reversed(tail_lines(self._round.number, rank, undated, self.search))
        if self._scene.replaying:
            lines = (line for line in lines if line.time <= self._scene.now)
        try:
            return list(itertools.islice(lines, count))[::-1]
        except LogError as error:
            self.problem = str(error)
            return []

    def page_after(self, rank: int, end: Position) -> Position | None:
        """Returns the end of the next page, or None if that is the latest."""
        positions = self._pages.after(self.parts.get(rank, ()), end, self.search, self.budget)
        return next(itertools.islice(positions, PAGE, None), None)

    def why_empty(self, rank: int) -> str:
        """Says why a rank has no lines. Many scripts print on rank 0 alone."""
        folder = self._pages.folder
        with contextlib.suppress(LogError):
            if rank not in self.parts and folder and folder.parts(self._round.number):
                return f"Rank {rank} has no output in this version, but other ranks have."
        return _NONE

    def remarks(self) -> Html:
        return join(
            self.problem and tag("p.muted", self.problem),
            self.budget.ran_out and tag("p.muted", "Still searching…", **{SEARCHING: True}),
        )


def _marked(text: str, search: Words | None) -> Content:
    """Returns a line with its matches marked. Of a very long one, that is the part with the first."""
    if len(text) > CHARACTERS:
        start = max(0, text.lower().find(search.lower) - CHARACTERS // 2) if search else 0
        text = f"{'… ' if start else ''}{text[start : start + CHARACTERS]} …"
    pieces = re.split(f"({re.escape(search.lower)})", text, flags=re.IGNORECASE) if search else [text]
    return [tag("mark", piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _lines(scene: Scene, lines: list[Line], search: Words | None, key: str, spec: str = "div.tail") -> Html:
    def row(line: Line) -> Html:
        part, index = line.position
        around = {"rank": line.rank, "grep": "", "end": (part, index + CONTEXT), "marked": line.position}
        is_marked = line.stream and line.position == scene.focus.marked and line.rank == scene.focus.rank
        return tag(
            f"div.{line.stream or 'missing'}{'.marked' if is_marked else ''}",
            tag("time", clock(line.time) if line.time else ""),
            tag("span", _marked(line.text, search)),
            data_key=f"{part} {index} {line.stream}",
            **(goes_to(scene, **around) if search else {}),
        )

    return tag(spec, tag("div.lines", map(row, lines)), data_key=key, tabindex=0)


def rank_output(scene: Scene, round: Round, rank: int) -> Html:
    """Returns the last lines that one rank printed, and a link to the rest."""
    found = _RoundOutput(scene, round, rank)
    if not (lines := found.last(rank, PREVIEW_LINES if scene.interactive else PAGE)):
        return empty(found.problem or found.why_empty(rank))
    whole = scene.interactive and tag("p", _link(scene, "All its output →", round.number, rank))
    return join(_lines(scene, lines, None, f"output {rank}"), whole)


def _link(scene: Scene, label: Content, round: int, rank: int) -> Html:
    return link(scene, label, view="output", round=round, rank=rank, grep="", end=None)


def _failed(round: Round) -> set[int]:
    return {*round.raised, *(rank for rank, end in round.exits.items() if end.failed)}


def finding_link(scene: Scene, finding: Finding) -> Html:
    """Returns the link from a finding to the end of its culprit's output, where a crash's traceback is."""
    round = next((item for item in scene.job.rounds if item.number == finding.round), None)
    if not round or not scene.interactive or scene.job.imported or scene.job.mode == "attach":
        return Html()
    failed = _failed(round)
    is_crash = finding.severity == "error" and not finding.blocking
    if not (ranks := list(finding.culprits) or (sorted(failed) if is_crash else [])):
        return Html()
    rank = next((rank for rank in ranks if rank in failed), ranks[0])
    what = "Traceback" if rank in round.raised else "Output"
    return _link(scene, f"{what} of rank {rank} →", round.number, rank)


def version_picker(scene: Scene, round: Round, default: str = "Latest") -> Html:
    """Returns the menu of rendezvous versions. `default` names the choice that leaves it to the view."""
    numbers = [item.number for item in scene.job.rounds]
    if len(numbers) < 2 or not scene.interactive:
        return Html()
    options = [
        tag(
            "option",
            f"{default} (version {round.number})" if scene.focus.round is None else default,
            value="",
        )
    ]
    options += [
        tag("option", f"Version {number}", value=number, selected=number == scene.focus.round)
        for number in sorted({*numbers[-VERSIONS:], round.number}, reverse=True)
    ]
    return tag("select", options, data_field="round", aria_label="Rendezvous version")


def _filters(scene: Scene, round: Round, *more: Content) -> Html:
    focus, last = scene.focus, max(0, round.world_size - 1)
    search = tag(
        "input", type="search", placeholder="Search", aria_label="Search", value=focus.grep, data_field="grep"
    )
    rank = tag(
        "input", type="number", min=0, max=last, value=focus.rank, placeholder="all", data_field="rank"
    )
    return tag(
        "div.row",
        search,
        tag("label.muted", "Rank ", rank),
        version_picker(scene, round),
        focus.rank is not None and link(scene, "All ranks", rank=None),
        tag("span.gap"),
        more,
        data_key="filters",
    )


def _fate(round: Round, rank: int) -> Html:
    end = round.exits.get(rank)
    if raised := round.raised.get(rank):
        return pill("fault", f"raised {raised.error.type}")
    return pill("fault", end.how) if end and end.failed else Html()


def _one_rank(scene: Scene, round: Round, rank: int) -> Html:
    found, end = _RoundOutput(scene, round, rank, scene.focus.grep), scene.focus.end
    lines = found.last(rank, PAGE + 1, end)
    has_older, lines = len(lines) > PAGE, lines[-PAGE:]
    after_last = (lines[-1].position[0], lines[-1].position[1] + 1) if lines else None
    older = goes_to(scene, end=lines[0].position) if has_older else {}
    newer = goes_to(scene, end=found.page_after(rank, end)) if end else {}
    is_over = scene.over or round is not scene.job.round
    buttons = rank in found.parts and (
        tag("button.small", "Older", disabled=not has_older, **older),
        tag("button.small", "Newer", disabled=not end, **newer),
        tag(
            "button.small",
            "Latest" if is_over else "Follow" if end else "Pause",
            disabled=is_over and not end,
            **goes_to(scene, end=None if end else after_last),
        ),
    )
    if rank >= round.world_size:
        nothing = f"Version {round.number} has no rank {rank}: its world size is {round.world_size:,}."
    elif found.search:
        nothing = "No line matches."
    else:
        nothing = "" if lines else found.why_empty(rank)
    raised = None if end or found.search else round.raised.get(rank)
    lacks_traceback = not any("Traceback (most recent call last)" in line.text for line in lines)
    return card(
        "output",
        (f"Output of rank {rank} in version {round.number} ", _fate(round, rank)),
        _filters(scene, round, buttons),
        found.remarks(),
        _lines(scene, lines, found.search, f"{round.number} {rank} {end}", "div.tail.whole")
        if lines
        else not found.budget.ran_out and empty(nothing),
        bool(lines) and rank not in found.parts and tag("p.muted", _TAILS_ONLY),
        raised is not None
        and lacks_traceback
        and tag("div", tag("h3", "Exception"), exception(raised.error)),
        tools=link(scene, "Stack and collectives →", view="ranks", rank=rank),
    )


def _all_ranks(scene: Scene, round: Round) -> Html:
    found, failed = _RoundOutput(scene, round, search=scene.focus.grep), _failed(round)
    blamed = {rank for item in scene.moment.findings if item.round == round.number for rank in item.culprits}
    printed = sorted(
        {*found.parts, *found.tails}, key=lambda rank: (rank not in blamed, rank not in failed, rank)
    )
    ranks = printed
    if found.search:  # as far as this page, and one more to know whether another follows
        matching = (rank for rank in printed if found.last(rank, 1))
        ranks = list(itertools.islice(matching, scene.focus.offset + RANKS + 1))
    first = page_start(scene.focus.offset, RANKS, len(ranks))
    blocks = [
        tag(
            "div",
            tag("h3", link(scene, f"Rank {rank}", rank=rank), " ", _fate(round, rank)),
            _lines(
                scene,
                found.last(rank, PAGE if rank in failed and not scene.interactive else PREVIEW_LINES),
                found.search,
                "text",
            ),
            data_key=rank,
        )
        for rank in ranks[first : first + RANKS]
    ]
    may_be_more = bool(found.search) and len(ranks) > first + RANKS
    pages = pager(scene, "offset", first, RANKS, len(ranks), "ranks", at_least=may_be_more)
    silent = 0 if found.search or not printed else round.world_size - len(printed)
    nothing = "No line matches." if printed else _NONE
    return card(
        "output",
        "Output" if len(scene.job.rounds) < 2 else f"Output of version {round.number}",
        scene.interactive and _filters(scene, round, pages),
        found.remarks(),
        blocks or (not found.budget.ran_out and empty(nothing)),
        silent > 0 and tag("p.muted", f"{plural(silent, 'other rank')} printed nothing."),
        bool(printed) and not found.parts and tag("p.muted", _TAILS_ONLY),
        tools=not scene.interactive and pages,
    )


def output(scene: Scene) -> Html:
    """Returns the output view: the rank in focus, or else every rank, with those at fault first."""
    if not (round := scene.round):
        return card("output", "Output", empty("No worker has started yet."))
    return _all_ranks(scene, round) if scene.focus.rank is None else _one_rank(scene, round, scene.focus.rank)

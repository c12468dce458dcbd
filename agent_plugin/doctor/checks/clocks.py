"""Checks that the nodes' clocks agree."""

from agent_plugin.doctor.reports import ClockOffset, Reports
from agent_plugin.doctor.result import Check, Problem
from elasticboard.diagnosis.wording import clauses
from elasticboard.events.text import format_duration
from elasticboard.log.clock import TOLERANCE

HARMFUL = 10.0  # seconds; torchrun's keep-alives come every 5 s, and expire after 15 s by a peer's clock


def _ahead(clock: ClockOffset, reference: ClockOffset) -> float:
    """Returns the seconds by which a clock is surely ahead of another; negative if it is surely behind."""
    return max(0.0, clock.least - reference.most) + min(0.0, clock.most - reference.least)


def check(reports: Reports) -> Check:
    clocks = reports.clocks
    if len(clocks) < 2:
        return Check.skipped("clocks", "There is no other clock to compare with.")
    middle = sorted(clocks, key=lambda node: clocks[node].least)[(len(clocks) - 1) // 2]
    offsets = {node: _ahead(clock, clocks[middle]) for node, clock in clocks.items()}
    wrong = {node: offset for node, offset in offsets.items() if abs(offset) >= TOLERANCE}
    if not wrong:
        spread = max(clock.most for clock in clocks.values()) - min(clock.least for clock in clocks.values())
        return Check.of("clocks", [], f"They agree to within {format_duration(max(spread, 0.001))}.")
    told = clauses(
        f"{node} is {format_duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'} {middle}"
        for node, offset in wrong.items()
    )
    problem = Problem(
        "failed" if max(map(abs, wrong.values())) >= HARMFUL else "warning",
        sorted(wrong) if 2 * len(wrong) < len(clocks) else [],
        f"The clocks differ: {told}.",
        f"Have chrony or ntpd set them; `chronyc tracking` shows whether it does. From {HARMFUL:g} s on, "
        "torchrun takes live nodes for dead.",
    )
    return Check.of("clocks", [problem], "")

"""Waits in which a library names the missing ranks itself: Horovod's stall report and monitored_barrier."""

from collections.abc import Iterator

from elasticboard.diagnosis.phrases import CANNOT_TELL, clauses, locations, sides_by, subject
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Finding, RanksAwaited, user_frame
from elasticboard.events.text import format_duration


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:2]) + (" and more" if len(names) > 2 else "")


def _apart(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Horovod cuts a long list short, and then only the kinds of operation can be compared."""
    if "..." in first or "..." in second:
        first, second = (
            tuple(name.partition(".")[0] for name in names if name != "...") for names in (first, second)
        )
    return set(first).isdisjoint(second)


def _crossed(report: RanksAwaited, sides: dict[tuple[str, ...], list[int]]) -> Finding:
    (few_lack, few), (many_lack, many) = sides.items()
    culprits = few if len(few) < len(many) else []
    return Finding(
        kind="collective_mismatch",
        severity="error",
        culprits=culprits,
        waiting=sorted(set(report.missing) - set(culprits)),
        summary=f"Deadlock: {subject(few, 'waits', 'wait')} in {_listed(many_lack)}; "
        f"{subject(many, 'waits', 'wait')} in {_listed(few_lack)}.",
        evidence=[
            f"{report.read_from}: Horovod reports that each side has not submitted what the other waits in.",
            *[CANNOT_TELL] * (not culprits),
        ],
        advice="Every rank must make the same calls in the same order. Look for a branch on something that "
        "may differ "
        "between ranks, such as a metric or whether a file exists.",
        time=report.time,
    )


def named_by_library(scene: Scene) -> Iterator[Finding]:
    for report in reversed(
        [item for item in scene.job.all(RanksAwaited) if item.round == scene.round.number]
    ):
        sides = sides_by(report.missing, report.missing.__getitem__)
        if len(sides) == 2 and _apart(*sides):
            yield _crossed(report, sides)
            continue
        # Where the ranks lack different things, some of them may only be waiting for the others.
        lacks = {names: set(names) for names in list(sides)[:64]}
        furthest = [names for names, own in lacks.items() if all(other <= own for other in lacks.values())]
        culprits = sides[furthest[0]] if furthest and len(lacks) == len(sides) else []
        if report.by == "Horovod" and len(culprits) > max(1, scene.world_size // 2):
            culprits = []  # as likely, the few made a call too many
        waiters = {
            rank: user_frame(item.error.frames)
            for rank, item in scene.round.raised.items()
            if rank not in report.missing
        }
        told = clauses(
            f"{subject(ranks, 'has', 'have')} not {f'submitted {_listed(names)}' if names else 'come'}"
            for names, ranks in sides.items()
        )
        how_long = f" over {format_duration(report.waited)}" if report.waited else ""
        yield Finding(
            kind="missing_rank",
            severity="error" if report.gave_up else "warning",
            culprits=culprits,
            waiting=sorted(waiters),
            locations=locations(waiters, "waiting"),
            summary=f"{report.by} has waited{how_long}: {told}.",
            evidence=[
                f"Read from {report.read_from}.",
                *["The log does not show whether the wait ended."] * (not report.gave_up),
                *[CANNOT_TELL] * (not culprits),
            ],
            advice="Find what the missing ranks were doing, and look for a call that only some ranks make.",
            time=report.time,
        )

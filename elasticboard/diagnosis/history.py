"""One finding for one trouble, however often it came back."""

from collections import Counter

from msgspec.structs import replace

from elasticboard.events import Finding, FindingCleared, FindingRaised
from elasticboard.events.text import format_duration
from elasticboard.state import Job, step_offsets

_PASSING = (
    "missing_rank",
    "transport_stall",
    "no_progress",
    "wait_cycle",
    "hang_timeout",
    "straggler",
    "no_gradient_sync",
)


def _same_failure(first: Finding, second: Finding) -> bool:
    places = [[(at.file, at.line) for at in finding.locations[:1]] for finding in (first, second)]
    # Ranks are dealt anew in each round, but a signal from outside has only the rank to go by.
    same_rank = first.culprits == second.culprits or first.kind != "worker_killed"
    return first.kind == second.kind != "node_lost" and places[0] == places[1] and same_rank


def is_count(fact: str) -> bool:
    """Whether `fold_restarts` has added it."""
    return "rounds in a row have ended this way" in fact or fact.startswith("The restart came after")


def fold_restarts(job: Job, endings: list[Finding]) -> list[Finding]:
    """`endings` are what ended each round, in order. A failure that restarts did not cure is one finding."""
    steps = {round.number: round.steps for round in job.rounds}
    offsets = step_offsets(job) if len(endings) > 1 else {}
    cut_short = {round.number for round in job.rounds if any(save.outcome != "ok" for save in round.saves())}
    folded: list[Finding] = []
    for finding in endings:
        before = folded[-1] if folded and folded[-1].round == finding.round - 1 else None
        if before and _same_failure(before, finding):
            count, (old, new) = before.count + 1, (before.round, finding.round)
            if offsets[new] + steps[new] > offsets[old] + steps[old] + 1:
                fact = f"{count} rounds in a row have ended this way, with progress in between."
            else:
                fact = f"Restart loop: {count} rounds in a row have ended this way, and got no further."
            folded[-1] = replace(finding, count=count, evidence=[*finding.evidence, fact])
        elif (
            before
            and finding.kind in ("checkpoint_truncated", "checkpoint_incomplete")
            and before.round in cut_short
        ):
            folded[-1] = finding  # its story begins with that crash
        elif before and not steps[finding.round] and before.kind != "node_lost":
            first = f"The restart came after another failure, which may be the first cause: {before.summary}"
            folded.append(replace(finding, evidence=[*finding.evidence, first]))
        else:
            folded.append(finding)
    return folded


def with_passing_trouble(job: Job, findings: list[Finding], succeeded: bool) -> list[Finding]:
    """Adds what a node reported and training then got over. Later evidence has replaced its own."""
    cleared: dict[str, list[float]] = {}
    for event in job.all(FindingCleared):
        cleared.setdefault(event.key, []).append(event.lasted)
    raised = [event.finding for event in job.all(FindingRaised) if event.finding.kind in _PASSING]
    times, present = Counter(finding.key for finding in raised), {finding.key for finding in findings}
    told = [
        replace(item, count=len(cleared[item.key]) + 1)
        if item.kind in _PASSING and item.key in cleared and item.active
        else item
        for item in findings
    ]
    for key, finding in {finding.key: finding for finding in raised}.items():
        if key not in present and (
            key in cleared or not finding.blocking or (succeeded and finding.round == job.round_number)
        ):
            often = f"It happened {times[key]} times" if times[key] > 1 else "It happened once"
            lasted = (
                f", for {format_duration(max(cleared[key]))}{' at most' * (times[key] > 1)}"
                if key in cleared
                else ""
            )
            told.append(
                replace(
                    finding, active=False, count=times[key], evidence=[*finding.evidence, f"{often}{lasted}."]
                )
            )
    return told

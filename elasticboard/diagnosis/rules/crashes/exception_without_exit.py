"""A worker has raised an exception and does not exit, so its peers wait and no launcher restarts the job.

A thread that is no daemon, or an atexit handler, keeps such a process alive.
"""

from collections.abc import Iterator

from elasticboard import catalogue
from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.errors import is_effect
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.evidence.wait_graph import wait_graph
from elasticboard.diagnosis.rules.text.known import advice_on
from elasticboard.diagnosis.wording import at, locations, operation_name, sentence, subject
from elasticboard.events import Finding, Kind, WorkerRaised, user_frame
from elasticboard.events.text import format_duration


def _lingers(evidence: RoundEvidence, raised: WorkerRaised) -> bool:
    """Whether a worker has outlived its exception by longer than an exit takes, and not exited by itself."""
    record, exited = evidence.stalled.get(raised.rank), evidence.round.exits.get(raised.rank)
    if not record or record.snapshot.seq < raised.seq or (exited and not exited.stopped):
        return False
    return record.last_seen - raised.time >= thresholds.EXIT_BLOCKED_AFTER


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    graph, stalled = wait_graph(evidence), evidence.stalled
    errors = {
        rank: raised.error
        for rank, raised in sorted(evidence.round.raised.items())
        if rank in graph.roots and _lingers(evidence, raised) and not is_effect(raised.error)
    }
    if not errors:
        return
    error, operation = errors[min(errors)], graph.roots[min(errors)]
    waiters = operation.waiters
    if not any(graph.waits[rank].blocked for rank in waiters):
        return
    waited = format_duration(max(stalled[rank].idle for rank in waiters))
    known = catalogue.look_up(error)
    advice, blames = (known.advice, known.blames) if known else advice_on(error)
    yield Finding(
        kind=Kind.WORKER_EXCEPTION,
        severity="error",
        culprits=list(errors),
        waiting=sorted(graph.waits),
        locations=[
            *locations({rank: user_frame(own.frames) for rank, own in errors.items()}),
            *locations({rank: wait.where for rank, wait in graph.waits.items()}, "waiting"),
        ],
        summary=sentence(
            f"{subject(errors, 'raised')} {error.headline} and "
            f"{'has' if len(errors) == 1 else 'have'} not exited"
            f"{at(user_frame(error.frames))}; {subject(waiters, 'has', 'have')} waited {waited} in "
            f"{operation_name(operation)}{at(graph.waits[waiters[0]].where)}"
        ),
        advice=f"{advice} A thread that is not a daemon, or an atexit handler, keeps the process alive.",
        blames=blames,
        retry=known.retry if known else "",
        time=min(stalled[rank].began for rank in waiters),
        blocking=True,
    )

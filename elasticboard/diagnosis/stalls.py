"""The operation in which ranks wait now. That is a fact for the timeline, and not yet a finding."""

from elasticboard.diagnosis.evidence.build import job_evidence, round_evidence
from elasticboard.diagnosis.evidence.model import RankEvidence
from elasticboard.diagnosis.evidence.operations import OperationType, Wait
from elasticboard.diagnosis.evidence.wait_graph import wait_graph
from elasticboard.diagnosis.profiling import pausing_ranks
from elasticboard.diagnosis.wording import operation_name
from elasticboard.events import StallBegan
from elasticboard.state import Job, Round


def _saving_or_evaluating(round: Round, ranks: list[int]) -> bool:
    saving = {save.rank for save in round.saves() if not save.ended and save.began.api != "dcp.async_save"}
    return all(rank in saving or (rank in round.stalled and round.stalled[rank].evaluating) for rank in ranks)


def _own_op(record: RankEvidence, wait: Wait) -> str:
    """Returns the name of a rank's own call, which after a mismatch is not its peers'."""
    main = wait.main
    if main.type is not OperationType.COLLECTIVE:
        return operation_name(main)
    own = (call.op for call in record.queue if (call.group, call.position) == (main.group, main.position))
    return next(own, main.op)


def current_stall(job: Job) -> StallBegan | None:
    """Returns the recorded operation in which most ranks wait, once every one of them has been seen twice."""
    if not (round := job.round):
        return None
    evidence = round_evidence(job_evidence(job, job.heard), round)
    graph = wait_graph(evidence)
    meetings: dict[tuple[str, str, int], list[int]] = {}
    for rank, wait in graph.waits.items() if graph.is_recorded else ():
        key = wait.main.group, _own_op(evidence.stalled[rank], wait), wait.main.position
        meetings.setdefault(key, []).append(rank)
    known = round.open_stall
    if known and (known.group, known.op, known.position) in meetings:
        return known
    if not meetings:
        return None
    (group, op, position), arrived = max(meetings.items(), key=lambda item: len(item[1]))
    if not all(graph.waits[rank].confirmed for rank in arrived):
        return None
    operation = graph.waits[arrived[0]].main
    missing = sorted({*operation.awaited, *operation.arrived} - set(arrived))  # or in another call there
    waited = max(evidence.stalled[rank].idle for rank in arrived)
    expected = bool(missing) and _saving_or_evaluating(round, missing)
    expected = expected or bool(pausing_ranks(evidence))
    return StallBegan(
        group, op, position, tuple(arrived), tuple(missing), waited, expected, round=round.number
    )

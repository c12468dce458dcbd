"""Gives orders to this node's ranks, turns their answers into votes, and keeps or undoes their files."""

import threading
from collections.abc import Callable

import psutil

from agent_plugin.monitor import NodeMonitor
from agent_plugin.monitor.messages import Saving
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe import contract
from agent_plugin.probe.messages import SaveStage
from agent_plugin.probe.requests import LastSave
from agent_plugin.probe.saving import journal, numbering
from agent_plugin.saving.votes import Vote
from elasticboard.diagnosis import is_effect
from elasticboard.system.stderr import warn

_CALLS = ("call", "rescue")
_Call = tuple[Worker, SaveStage, str]  # with its token


def _is_gone(worker: Worker) -> bool:
    return not worker.connection or worker.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def _vote_if_unable(worker: Worker, stage: SaveStage) -> Vote | None:
    """Returns the vote of a rank that is known to be unable to take part in a stage."""
    rank, registered = worker.rank, worker.on_save.get("registered")
    if stage == "offer" and not worker.final_counts()[0]:
        return Vote("the workers had not made a step yet", rank=rank)
    if stage == "offer" and registered and registered.trouble:
        return Vote(f"rank {rank} cannot save alone: {registered.trouble}", rank=rank)
    # What it raises after a scheduler's SIGTERM is an effect too, as of its DataLoader's death.
    has_own_error = worker.error and not is_effect(worker.error) and "terminated" not in worker.on_save
    if stage == "offer" and has_own_error:
        return Vote(f"rank {rank} has failed itself", broken=True, rank=rank)
    if stage in ("hold", "meet") and (worker.error or "exiting" in worker.on_save):
        return Vote(f"rank {rank} has failed", broken=True, rank=rank)
    return None


def _vote_of(worker: Worker, stage: SaveStage, token: str) -> Vote | None:
    is_gone, rank = _is_gone(worker), worker.rank  # first, since its answer may be its last word
    answer: Saving | None = worker.on_save.get(stage)
    if obstacle := _vote_if_unable(worker, stage):
        return obstacle
    if not answer or answer.token != token or (is_gone and stage not in _CALLS):
        return Vote(f"rank {rank} is not running", broken=True, rank=rank) if is_gone else None
    prefix = f"rank {rank} cannot save alone:" if stage == "offer" else f"on rank {rank},"
    return Vote(
        trouble=answer.trouble and f"{prefix} {answer.trouble}",
        rank=rank,
        count=answer.count,
        start=(answer.certainty, answer.start),
        survivor_saves=answer.survivor_saves,
        duration=answer.duration,
        files={path: (changed, changed) for path, changed in answer.files.items()},
    )


class Ranks:
    """The ranks of one round on this node."""

    def __init__(self, monitor: NodeMonitor) -> None:
        self._monitor = monitor
        self.workers = monitor.workers
        self._calls: list[_Call] = []  # whose files are neither confirmed nor undone yet
        self._confirmed: list[_Call] = []
        self._keeping = threading.Lock()

    def that_said(self, stage: SaveStage) -> list[Worker]:
        return [worker for worker in self.workers if stage in worker.on_save]

    @property
    def registered(self) -> bool:
        return bool(self.that_said("registered"))

    @property
    def survivor_saves(self) -> bool:
        return any(worker.on_save["registered"].survivor_saves for worker in self.that_said("registered"))

    def lack_step(self, last: LastSave | None) -> bool:
        """Whether the script has resumed from a step that is not known, so that it cannot be saved."""
        said = [worker.on_save["registered"] for worker in self.that_said("registered")]
        certainty = max((message.certainty for message in said), default=numbering.ASSUMED)
        is_ours = any(numbering.has_loaded(last, message.files) for message in said)
        return certainty == numbering.UNKNOWN and not is_ours

    def order(
        self,
        stage: SaveStage,
        token: str = "",
        step: int = 0,
        seconds: float = 0.0,
        last: LastSave | None = None,
        only: int | None = None,
    ) -> None:
        """Sends an order to every rank, or to `only` one. See `requests.SaveOrder`."""
        for worker in self.workers:
            if only in (None, worker.rank):
                if stage in _CALLS:
                    self._calls.append((worker, stage, token))
                self._monitor.send(
                    worker,
                    {
                        "type": "save",
                        "stage": stage,
                        "token": token,
                        "step": step,
                        "seconds": seconds,
                        "last": last,
                    },
                )

    def votes(
        self, stage: SaveStage, token: str, silence: Callable[[Worker], Vote | None], only: int | None = None
    ) -> list[Vote | None]:
        """Returns each rank's vote. `silence` gives that of one that has not answered, or None to wait."""
        workers = (worker for worker in self.workers if only in (None, worker.rank))
        return [_vote_of(worker, stage, token) or silence(worker) for worker in workers]

    @property
    def in_a_call(self) -> bool:
        """Whether a rank may still be in the save function."""
        return any(_vote_of(worker, stage, token) is None for worker, stage, token in self._calls)

    def confirm_files(self) -> None:
        """Notes that the calls so far must never be undone."""
        calls, self._calls = self._calls, []
        self._confirmed += calls

    def keep_files(self) -> None:
        """Deletes what confirmed calls have replaced. It returns only once that is done, on any thread."""
        with self._keeping:
            while self._confirmed:
                self._settle(journal.keep, self._confirmed.pop(), "delete the files that a save has replaced")

    def undo_files(self) -> None:
        while self._calls:
            self._settle(journal.undo, self._calls.pop(), "undo a save that went wrong")

    def forget_files(self) -> None:
        self._calls.clear()

    def _settle(self, settle: Callable[[str], None], call: _Call, what: str) -> None:
        worker, _, token = call
        try:
            settle(contract.journal_file(self._monitor.folder, worker.token, token))
        except OSError as error:
            warn(f"Cannot {what}: {error}")

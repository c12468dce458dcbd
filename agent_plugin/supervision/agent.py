"""torch's elastic agent, with a loop in which all nodes decide together."""

import contextlib
import signal
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException

from agent_plugin.compat import torch_compat
from agent_plugin.fallback.unshared_log import SharingCheck
from agent_plugin.membership import Cause, Decision, JobOver, Membership, Report, RoundOver, Session
from agent_plugin.membership.interruptible import try_within
from agent_plugin.membership.suspicion import has_suspect
from agent_plugin.monitor import NodeMonitor
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.saving import RoundSaves, SaveSettings
from agent_plugin.supervision.failures import with_job_step
from agent_plugin.supervision.spares import Spares
from agent_plugin.supervision.stopping import Grace, live_members
from agent_plugin.supervision.stuck_workers import is_held_by_shared_storage
from agent_plugin.supervision.workers import Workers
from elasticboard.events import JobEnded, Outcome, RoundEnded, RoundStarted
from elasticboard.log import Recorder
from elasticboard.system.reaper import Reaper
from elasticboard.system.stopwatch import Stopwatch

DEFAULT_SHUTDOWN_TIMEOUT = 30  # seconds, as in torch
SIGNAL_SPREAD = 0.3  # seconds; a scheduler that ends one node is often about to end them all
FAILURE_SPREAD = 2.0  # seconds; a bug that all ranks have shows on the fastest node first
HARDWARE_SPREAD = 1.0  # seconds; the same for a hardware error, whose verdict is due within 2 s
EXIT_PATIENCE = 3.0  # seconds for a worker that has raised to exit, so that torch can tell of it
STEP_TIMEOUT = 3.0  # seconds for finding the job's step of an error
LEAVING_PATIENCE = 3.0  # seconds that a leaving node waits for the decision on its round
SAVING_TIMEOUT = 16.0  # the same where a save depends on it; by then a silent peer counts as lost
_OUTCOMES: dict[str, Outcome] = {"succeed": "succeeded", "fail": "failed", "stop": "stopped"}


class Departure(Exception):
    """Ends the agent's loop for a reason other than its own workers' result."""


@dataclass
class Node:
    """The parts that an agent works with, and the results that are logged when its process exits."""

    recorder: Recorder
    monitor: NodeMonitor
    reporter: Reporter
    reaper: Reaper
    spares: Spares | None
    chosen_grace: bool  # the user gave --shutdown-timeout
    save_settings: SaveSettings
    agent: "BoardAgent | None" = None
    end: JobEnded | None = None
    cut_off: bool = False  # so `end` is this node's own, and the job may go on without it
    drained: bool = False  # it is to leave now, in good order
    stopped: bool = False  # the job is to end, so it joins no further round


class BoardAgent(LocalElasticAgent):
    """torch's local agent with another main loop: start a round, watch it, agree on its end, repeat."""

    def __init__(self, node: Node, spec: WorkerSpec, **options: Any) -> None:
        # The static backend's values would outlive the first round.
        spec.master_addr = spec.master_port = None
        super().__init__(spec, **options)
        torch_compat.require_agent(self)
        assert isinstance(spec.rdzv_handler, Membership)
        self.membership = spec.rdzv_handler
        self._node = node
        self._workers: Workers | None = None
        self.saves: RoundSaves | None = None  # of the round whose workers these are
        self._result: RunResult | None = None
        self._round_began = 0.0
        self._sharing = SharingCheck(node.recorder)
        self._unreaped: list[int] = []  # pids of earlier rounds' workers
        node.agent = self

    def _invoke_run(self, role: str = "default") -> RunResult:
        try:
            while True:
                session = self._start_round()
                self._watch(session)
                decision = self._agree_on_ending(session)
                if decision.action != "restart":
                    return self._finish(session, decision)
        except JobOver as over:
            self._node.end = over.end
            self.membership.depart(close=False)
            raise Departure from None
        except SignalException as error:
            # Otherwise this is the second signal.
            orderly = error.sigval == signal.SIGTERM and not self._node.drained
            self._leave(f"it received {error.sigval.name}", error.sigval, orderly)
            raise
        except Exception as error:
            why = "it was drained" if isinstance(error, Departure) else f"its agent failed: {error}"
            self._leave(why, signal.SIGTERM, orderly=isinstance(error, Departure))
            raise

    def _start_round(self) -> Session:
        """Joins the next round and starts its workers, unless it ends before they can start."""
        while True:
            self._workers = self._result = self.saves = None
            try:
                self._initialize_workers(self._worker_group)
            except RoundOver:
                if not self.membership.session:
                    continue
            assert self.membership.session
            return self.membership.session

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        began = time.monotonic()
        self._raise_if_leaving(between_rounds=True)
        self.membership.join(partial(super()._rendezvous, worker_group), self._while_waiting)
        session = self.membership.session
        assert session and session.roster
        roster, ranks = session.roster, [worker.global_rank for worker in worker_group.workers]
        self._remaining_restarts = worker_group.spec.max_restarts - roster.budget.spent
        self._node.recorder.round = roster.round
        self._round_began = time.monotonic()
        self._node.recorder.emit(
            RoundStarted(
                group_rank=session.rank,
                nodes=len(roster.nodes),
                world_size=worker_group.workers[0].world_size,
                ranks=tuple(ranks),
                duration=round(self._round_began - max(began, self.membership.unparked), 3),
                restarts=roster.budget.spent,
                master=f"{roster.master_addr}:{roster.master_port}",
                members=tuple(roster.nodes) if session.rank == 0 else (),
            )
        )
        self._sharing.begin_round(roster.nodes)
        self._node.reporter.peers.begin_round(roster.round, roster.relays_without(session.rank))
        self._node.reporter.begin_round(roster.round, session.end if session.rank == 0 else None)

    def _setup_local_watchdog(self, envs: dict[int, dict[str, str]]) -> None:
        """Adds the probe's variables to the workers' environments.

        This is the one call through which torch shows them before it starts the workers.
        """
        ranks = [worker.global_rank for worker in self._worker_group.workers]
        for local, extra in enumerate(self._node.monitor.expect(self._node.recorder.round, ranks)):
            envs[local].update(extra)
        monitor, world_size = self._node.monitor, self._worker_group.workers[0].world_size
        for worker in monitor.workers:
            monitor.output.store(worker.token, worker.round, worker.rank, ranks, world_size)
        super()._setup_local_watchdog(envs)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        node = self._node
        warm = set(node.spares.pids) if node.spares else set()
        self._keep_last_output()
        pids = super()._start_workers(worker_group)
        assert self._pcontext
        ranks = [worker.global_rank for worker in worker_group.workers]
        grace = Grace(self._grace, may_shorten=not node.chosen_grace)
        self._workers = Workers(
            self._pcontext,
            ranks,
            warm,
            node.monitor,
            node.recorder,
            node.reaper,
            self.membership.vitals,
            grace,
        )
        if session := self.membership.session:
            self.saves = RoundSaves(
                session, self.membership, node.save_settings, node.monitor, node.recorder, node.reporter
            )
        return pids

    def _keep_last_output(self) -> None:
        """Moves the last round's output aside if torch would delete it.

        torch empties the attempt's folder, and a restart that costs nothing is the same attempt.
        """
        error_files = self._pcontext.error_files if self._pcontext else {}
        attempt = Path(error_files.get(0, "")).parent.parent
        if attempt.name == f"attempt_{self._worker_group.spec.max_restarts - self._remaining_restarts}":
            with contextlib.suppress(OSError):
                attempt.rename(f"{attempt}.before_version_{self._node.recorder.round}")

    def _raise_if_leaving(self, between_rounds: bool = False) -> None:
        if self._node.drained or (between_rounds and self._node.stopped):
            raise Departure

    def _while_waiting(self) -> None:
        self._raise_if_leaving(between_rounds=True)
        if self._node.spares and self.membership.is_spare:
            self._node.spares.replenish(training=True, round_age=0.0)

    def _watch(self, session: Session) -> None:
        """Monitors the workers until any node has a reason to end the round."""
        spec = self._worker_group.spec
        while not session.cause:
            session.changed.wait(min(spec.monitor_interval, 1.0))
            self._raise_if_leaving()
            self.membership.check_store(session)
            if self.membership.parked and not session.cause:
                self._leave_to_park(session)
            self._check_standing(session)
            if session.cause or session.finished or not (workers := self._workers):
                continue
            workers.note_exits()
            if workers.raised_hardware_fault and self.membership.standing.policy.excludes:
                session.end(workers.failure_cause())
                continue
            if self.saves and (failure := self.saves.failure()):
                session.end(Cause("worker_failed", failure))
                continue
            if not workers.failed:
                with workers.sparing_siblings(bool(self.saves and self.saves.registered)):
                    self._result = self._monitor_workers(self._worker_group)
                workers.note_result(self._result)
            state = self._result.state if self._result and not workers.failed else WorkerState.FAILED
            if state == WorkerState.SUCCEEDED:
                self._in_exit_barrier = True
                session.finish()
            elif state == WorkerState.UNHEALTHY:  # by TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT
                session.end(Cause("worker_failed", f"a worker on {session.node} is stuck in the kernel"))
            elif state != WorkerState.HEALTHY:
                session.end(workers.failure_cause(otherwise=f"workers are {state.value}"))
            elif self._node.spares:
                self._node.spares.replenish(self._node.monitor.training, time.monotonic() - self._round_began)

    def _check_standing(self, session: Session) -> None:
        """Ends the round if this node is excluded."""
        standing = self.membership.standing
        if self._unreaped and not live_members(self._unreaped):
            self._unreaped = []
            standing.withdraw("unreaped")
        if (exclusion := standing.exclusion) and not session.cause:
            if self._workers:  # first, or the others would load half a file
                self._workers.let_saves_finish(collective=exclusion.grounds == "command")
            session.end(Cause("node_excluded", f"{session.node} was excluded: {exclusion.detail}"))

    def _report(self, session: Session, workers: Workers | None) -> Report:
        """Returns what this node has to say on the round's end."""
        standing = self.membership.standing
        report = workers.report() if workers else Report(session.node)
        if workers and (own := workers.own_failure()):
            rank, failure = own
            if failure.kind == "code" and standing.policy.stops_on_repeat:
                find = partial(with_job_step, failure, rank, self._node.recorder, self._node.reporter)
                failure = try_within(find, STEP_TIMEOUT) or failure
            report = replace(report, own_failure=failure)
        if self._result and self._result.state == WorkerState.UNHEALTHY:
            if workers and not is_held_by_shared_storage(workers.pids.values()):
                standing.accuse("unreaped", "one of its workers is stuck in the kernel")
            report = replace(report, veto=True)
        report = standing.complete(report)
        if workers and (report.fault or (report.own_failure and report.own_failure.kind == "hardware")):
            workers.let_saves_finish(collective=False)  # once it is excluded, nobody waits for its saves
        return report

    def _with_part(self, report: Report) -> Report:
        """Adds to a report that this node takes part in the round's last save and stop, if it has workers."""
        return replace(report, stopping=True, saving=self.saves.registered) if self.saves else report

    def _leave_to_park(self, session: Session) -> None:
        if self._workers:  # first, or the others would load half a file
            self._workers.let_saves_finish(collective=True)
        session.end(Cause("node_left", f"{session.node} left: it was parked"))

    def _agree_on_ending(self, session: Session) -> Decision:
        """Takes evidence, reports to the other nodes, waits for the decision, and only then stops the
        workers.
        """
        reason, workers = session.cause.reason if session.cause else None, self._workers
        if reason == "node_left":
            time.sleep(SIGNAL_SPREAD)
            self._raise_if_leaving()
        standing = self.membership.standing
        if workers and reason == "worker_failed" and standing.policy.excludes:
            self._await_same_failure(session, workers)
        peer_is_out = reason == "node_excluded" and not standing.exclusion
        if workers and (peer_is_out or reason in ("worker_failed", "hang", "node_lost")):
            workers.take_evidence()
        if self.membership.parked:
            session.report(self._with_part(Report(session.node, "left", "it was parked")))
        session.report(self._with_part(self._report(session, workers)))
        while not (decision := session.decision):
            session.changed.clear()
            if not session.decision:
                session.changed.wait(0.1)
            self.membership.check_store(session)
        self._in_exit_barrier = False
        self.membership.remember(session)
        if workers and session.roster:
            self._log_ending(session, decision)
            self._stop(workers, session, decision)
        return decision

    def _await_same_failure(self, session: Session, workers: Workers) -> None:
        """Gives these workers time to fail as a peer's have, where that would clear the peer's node."""
        if session.cause and session.cause.hardware:
            workers.wait_for_error_or_peers(HARDWARE_SPREAD)
        elif has_suspect(self.membership.standing.ledger.strikes):
            workers.wait_for_failure(FAILURE_SPREAD)

    def _log_ending(self, session: Session, decision: Decision) -> None:
        assert session.roster
        # The others' account then stands: they have ended the job first, and that is why they are gone.
        gone = [rank for rank in decision.gone if rank not in decision.excluded]
        woke_alone = session.host_was_stopped and len(gone) == len(session.assignment.ids) - 1
        self._node.recorder.emit(
            RoundEnded(
                reason=decision.reason,
                action=decision.action,
                detail=decision.detail,
                spent=decision.spent,
                restarts=decision.restarts,
                gone=tuple(session.roster.nodes[rank] for rank in gone),
                excluded=tuple(session.roster.nodes[rank] for rank in decision.excluded),
                repeated=decision.repeated,
                vetoed=decision.vetoed,
                noticed_ago=round(time.monotonic() - session.noticed, 3),
                alone=decision.alone or woke_alone,
            )
        )

    def _is_planned(self, decision: Decision) -> bool:
        """Whether the round ends for a reason other than a fault."""
        out = self.membership.standing.ledger.excluded
        by_command = decision.reason == "node_excluded" and bool(out) and out[-1].grounds == "command"
        return by_command or decision.reason in ("node_joined", "node_left", "command")

    def _stop(self, workers: Workers, session: Session, decision: Decision) -> None:
        standing, saves, planned = self.membership.standing, self.saves, self._is_planned(decision)
        # It was frozen or cut off, and the job has moved on without it.
        replaced = session.rank in decision.gone and not self.membership.parked
        if session.rank in decision.excluded:
            replaced = workers.abandoned = not (planned and decision.reason == "node_excluded")
        workers.planned = planned
        if saves and not replaced:
            saves.save_last(decision, planned)
        if (planned or decision.action != "fail") and not replaced and not (saves and saves.stuck):
            workers.let_saves_finish(collective=planned and not decision.gone)
        if saves and planned and not replaced:
            workers.prepare_signal()
            saves.meet_for_signal()
        if saves:
            saves.before_signal()
        if (decision.action == "fail" and workers.raised_hardware_fault) or (saves and saves.awaits_failure):
            workers.wait_for_failure(EXIT_PATIENCE)
        workers.note_exits()
        if workers.failed and not (self._result and self._result.is_failed()):
            with workers.sparing_siblings(bool(saves and saves.stuck)):  # those get SIGKILL
                self._result = self._monitor_workers(self._worker_group)  # collects the error files
        self._shut_down(signal.SIGTERM, replaced)
        self._worker_group.state = WorkerState.STOPPED
        if stuck := [pid for pid in workers.unreaped if not is_held_by_shared_storage([pid])]:
            self._unreaped += stuck
            standing.accuse("unreaped", f"its worker with pid {stuck[0]} does not end on SIGKILL")
        if decision.action == "restart":
            self._node.reporter.end_round(speak=_is_speaker(session, decision))

    def _shut_down(self, death_sig: signal.Signals, replaced: bool = False) -> None:
        """Stops the workers, at once where the job has moved on or a save of ours cannot finish."""
        saves = self.saves
        if saves:
            saves.before_signal()
        at_once = replaced or bool(saves and saves.stuck)
        torch_compat.shut_down(self, signal.SIGKILL if at_once else death_sig, self._grace)
        if saves:
            saves.after_stop(replaced)

    @property
    def _grace(self) -> int:
        """Seconds from the signal that stops a worker to SIGKILL. Older versions of torch have no setting."""
        return getattr(self, "_shutdown_timeout", DEFAULT_SHUTDOWN_TIMEOUT)

    def _finish(self, session: Session, decision: Decision) -> RunResult:
        """Ends the job.

        Returns torch's result where this node's workers explain the end, and raises Departure otherwise.
        """
        speaker = _is_speaker(session, decision)
        cause = (
            self._node.reporter.end_job(speak=speaker, failed=decision.action == "fail") or decision.detail
        )
        end = JobEnded(_OUTCOMES[decision.action], cause, decision.repeated)
        self._node.end = self.membership.agree_on_end(end, speaker or decision.action != "fail")
        self._node.cut_off = decision.alone and not decision.gone
        self.membership.depart(close=True)
        wanted = WorkerState.SUCCEEDED if decision.action == "succeed" else WorkerState.FAILED
        if decision.action != "stop" and self._result and self._result.state == wanted:
            self._worker_group.state = wanted
            return self._result
        raise Departure

    def _leave(self, why: str, death_sig: signal.Signals, orderly: bool) -> None:
        """Leaves without closing the rendezvous, and says so, so that nobody waits for a heartbeat.

        In an `orderly` departure, its workers save with the others and get their signal with them.
        """
        name, session = self._node.recorder.node, self.membership.session
        if self._workers:
            self._workers.planned, self._workers.draining = True, self._node.drained
        try:
            if self._workers and self._node.drained:  # first, or the others would load half a file
                self._workers.let_saves_finish(collective=not (session and session.cause))
        finally:
            self.membership.announce_closing()
            if session and not session.decision and not session.finished:
                session.end(Cause("node_left", f"{name} left: {why}"))
                report = Report(name, "left", why)
                session.report(self._with_part(report) if orderly else report)
        with contextlib.ExitStack() as at_last:  # another signal may come at any line
            at_last.callback(self.membership.depart, close=False)
            at_last.callback(self._shut_down, death_sig)
            if orderly and self._workers and self.saves:
                self._see_round_out(self._workers, self.saves)

    def _see_round_out(self, workers: Workers, saves: RoundSaves) -> None:
        """Takes part in the last save of the round that this node is leaving."""
        session, waited = saves.session, Stopwatch()
        patience = SAVING_TIMEOUT if saves.registered else LEAVING_PATIENCE
        while session.cause and not session.decision and waited.elapsed < patience:
            time.sleep(0.01)
            self.membership.check_store(session)
        if (decision := session.decision) and not saves.is_over:
            planned = self._is_planned(decision)
            saves.save_last(decision, planned)
            if planned:
                workers.prepare_signal()
                saves.meet_for_signal()


def _is_speaker(session: Session, decision: Decision) -> bool:
    """Whether this is the first surviving node, which tells the user what happened."""
    staying = (rank for rank in range(len(session.assignment.ids)) if rank not in decision.gone)
    return session.rank == next(staying, min(decision.excluded, default=-1))

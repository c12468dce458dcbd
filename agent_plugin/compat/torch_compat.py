"""Every private name of torch that the agent's side uses, and what each costs if it has moved."""

import functools
import inspect
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from types import FrameType
from typing import Any

from torch.distributed import Store
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api as processes
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousParameters,
    dynamic_rendezvous,
    utils,
)
from torch.distributed.launcher import api as launcher

from agent_plugin.compat.required_names import available, require

LONGEST_POLL_GAP = 2.0  # seconds; a longer gap between two reads of the rendezvous was an outage
_LONG_AGO = datetime.fromtimestamp(0, timezone.utc)

_OVERRIDDEN = ("_invoke_run", "_rendezvous", "_setup_local_watchdog", "_start_workers")
_ACTIONS = (
    "FINISH",
    "KEEP_ALIVE",
    "MARK_RENDEZVOUS_COMPLETE",
    "REMOVE_FROM_PARTICIPANTS",
    "REMOVE_FROM_REDUNDANCY_LIST",
    "REMOVE_FROM_WAIT_LIST",
    "SYNC",
)
_STATE = ("round", "complete", "deadline", "participants", "wait_list", "redundancy_list", "last_heartbeats")


def require_agent(agent: LocalElasticAgent | None = None) -> None:
    """Raises Unsupported unless torch's agent has every private name that ours uses.

    An override of a method that has moved would silently never be called.
    """
    require(launcher, "LocalElasticAgent", "rdzv_registry")
    require(LocalElasticAgent, *_OVERRIDDEN, "_initialize_workers", "_monitor_workers", "_shutdown")
    if agent:
        require(agent, "_worker_group", "_pcontext", "_remaining_restarts")


def shut_down(agent: LocalElasticAgent, death_sig: signal.Signals, timeout: int) -> None:
    """Stops the agent's workers. Older versions of torch take no time-out, and wait 30 s."""
    takes_timeout = "timeout" in inspect.signature(agent._shutdown).parameters
    agent._shutdown(death_sig, **({"timeout": timeout} if takes_timeout else {}))


def parse_rendezvous_config(text: str) -> dict[str, str]:
    """Returns the settings of --rdzv-conf."""
    require(utils, "_parse_rendezvous_config")
    return utils._parse_rendezvous_config(text)


def is_this_machine(host: str) -> bool:
    """Whether the name or address is this machine's, by torch's own test where that exists."""
    otherwise = "the rendezvous's host is the node that can bind its address"
    if available(utils, "_matches_machine_hostname", otherwise=otherwise):
        return utils._matches_machine_hostname(host)
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as trial:
            trial.bind(address)
    except OSError:
        return False
    return True


def launch_with(
    agent: Callable[..., object], handler: Callable[[RendezvousParameters], RendezvousHandler]
) -> None:
    """Makes torch's launcher use this agent class and rendezvous handler.

    torch's launcher names its agent class and handler registry outright, so they are replaced there.
    """
    launcher.LocalElasticAgent = agent  # type: ignore[misc, assignment]
    launcher.rdzv_registry = type("Registry", (), {"get_rendezvous_handler": staticmethod(handler)})  # type: ignore[assignment]


def handle_signals_with(handler: Callable[[int, FrameType | None], None]) -> None:
    """Replaces torch's signal handler, which torch installs anew with each round's workers."""
    if available(processes, "_terminate_process_handler", otherwise="--drain-on-sigterm is off"):
        processes._terminate_process_handler = handler  # type: ignore[assignment]


Popen = Callable[[tuple[str, ...], dict[str, str], int | None, int | None], subprocess.Popen[bytes]]


def start_workers_with(popen: Callable[[Popen], Popen]) -> bool:
    """Lets `popen` start torch's workers, and returns whether this version of torch allows that.

    `popen` gets torch's own way to start a worker and returns the one to use. Both take (argv, environment,
    stdout, stderr), where None is the agent's own stream.
    """
    has = functools.partial(available, otherwise="--warm-spares is off, and early output is not stored")
    if not (has(processes, "SubprocessHandler") and has(processes.SubprocessHandler, "_popen")):
        return False

    def start(self: Any, args: tuple[str, ...], env: dict[str, str], *more: Any, **named: Any) -> Any:
        if more or named or not has(self, "_stdout", "_stderr"):
            return stock(self, args, env, *more, **named)
        files = self._stdout, self._stderr

        def cold(args: tuple[str, ...], env: dict[str, str], stdout: int | None, stderr: int | None) -> Any:
            self._stdout, self._stderr = stdout, stderr
            try:
                return stock(self, args, env)
            finally:
                self._stdout, self._stderr = files

        stdout, stderr = (file.fileno() if file else None for file in files)
        return popen(cold)(args, env, stdout, stderr)

    stock = processes.SubprocessHandler._popen
    processes.SubprocessHandler._popen = start  # type: ignore[method-assign]
    return True


def exit_codes(context: processes.PContext) -> dict[int, int | None]:
    """Returns the workers' exit codes by local rank.

    Unlike `context.wait`, this does not stop the siblings of a failed worker.
    """
    has = functools.partial(available, otherwise="the exits of workers that the agent stops are not logged")
    own: Any = context
    if not isinstance(context, processes.MultiprocessContext):
        handlers = own.subprocess_handlers if has(own, "subprocess_handlers") else {}
        return {rank: handler.proc.poll() for rank, handler in handlers.items() if has(handler, "proc")}
    started = own._pc.processes if has(own, "_pc") and own._pc else []
    return {rank: process.exitcode for rank, process in enumerate(started)}


@dataclass(frozen=True)
class RendezvousView:
    """A copy of the dynamic rendezvous's state, with nodes as their ids."""

    round: int
    complete: bool
    participants: list[str]  # by rank, once the round is complete
    waiting: frozenset[str]  # for the next round
    standing_by: frozenset[str]  # beyond the maximum

    @property
    def everyone(self) -> frozenset[str]:
        return self.waiting | self.standing_by | frozenset(self.participants)


ViewTest = Callable[[RendezvousView], bool]


@dataclass(frozen=True)
class StateSummary:
    """How far a round has got in forming."""

    present: int
    complete: bool
    last_call: float  # seconds until the round forms without the rest; infinite below the minimum


def summarize_state(state: bytes) -> StateSummary:
    """Returns a summary of the pickled state that torch hands to a backend."""
    decoded = pickle.loads(state)
    left = (
        (decoded.deadline - datetime.now(timezone.utc)).total_seconds() if decoded.deadline else float("inf")
    )
    return StateSummary(len(decoded.participants), decoded.complete, left)


def expire_by_own_clock(handler: dynamic_rendezvous.DynamicRendezvousHandler, members_send: bool) -> None:
    """Makes keep-alives expire by this node's monotonic clock.

    torch expires a keep-alive by its date, so a fast clock or a store's outage would expel everyone.

    Here one expires when this node has watched it stand still. `members_send`: also in a completed round.
    """
    holder: Any = handler._state_holder
    if members_send and not available(
        holder, "_settings", "_sanitize", otherwise="keep-alives expire by date"
    ):
        return
    require(holder, "_settings")  # by date, the members of a round would expire: they send none
    settings = holder._settings
    expiry = settings.keep_alive_interval.total_seconds() * settings.keep_alive_max_attempt
    holder._settings = replace(settings, keep_alive_interval=timedelta(3650), keep_alive_max_attempt=1)
    if not available(holder, "_sanitize", otherwise="only heartbeats find a dead node, not keep-alives"):
        return
    expel = holder._sanitize
    ages: dict[tuple[Any, datetime], float] = {}
    polled = time.monotonic()

    def sanitize() -> None:
        nonlocal ages, polled
        state, now = holder.state, time.monotonic()
        exempt = state.participants if state.complete and not members_send else ()
        if now - polled >= 0.5:
            watched, polled = min(now - polled, LONGEST_POLL_GAP), now
            beats = (beat for beat in state.last_heartbeats.items() if beat[0] not in exempt)
            ages = {beat: ages[beat] + watched if beat in ages else 0.0 for beat in beats}
        for (node, sent), age in ages.items():
            if age > expiry and state.last_heartbeats.get(node) == sent and node not in exempt:
                state.last_heartbeats[node] = _LONG_AGO
        expel()

    holder._sanitize = sanitize


class DynamicSteps:
    """Drives torch's dynamic rendezvous one step at a time.

    `next_rendezvous` sleeps a second between reads, cannot be interrupted, and ends by blocking on a
    rank 0 that may be dead. These are the same state machine and executor without that.
    """

    def __init__(self, handler: dynamic_rendezvous.DynamicRendezvousHandler) -> None:
        require(dynamic_rendezvous, "_Action", "_RendezvousJoinOp", "_RendezvousCloseOp")
        require(dynamic_rendezvous._Action, *_ACTIONS)
        require(handler, "_state_holder", "_heartbeat_lock", "_store", "_this_node", "_op_executor")
        require(handler._state_holder, "state", "sync")
        require(handler._state_holder.state, *_STATE)
        self._actions = dynamic_rendezvous._Action
        self._handler = handler
        self._holder: Any = handler._state_holder
        vars(self._holder)["_cache_duration"] = 0
        self._lock: threading.Lock = handler._heartbeat_lock
        self.store: Store = handler._store
        self.id = repr(handler._this_node)
        # Each keep-alive rewrites the whole state, and a round's members watch each other anyway.
        expire_by_own_clock(handler, members_send=False)
        # It only labels telemetry, and reads the source of every frame on each call.
        dynamic_rendezvous.get_method_name = functools.partial(str, "rendezvous")

    def view(self) -> RendezvousView:
        with self._lock:
            self._holder.sync()
            return self._view(self._holder.state)

    @staticmethod
    def _view(state: Any) -> RendezvousView:
        return RendezvousView(
            state.round,
            state.complete,
            [repr(node) for node in sorted(state.participants, key=state.participants.get)],
            frozenset(map(repr, state.wait_list)),
            frozenset(map(repr, state.redundancy_list)),
        )

    def _run(self, decide: Callable[[Any, float], Any], deadline: float) -> None:
        with self._lock:
            self._handler._op_executor.run(decide, deadline)

    def leave(self) -> None:
        """Withdraws from the round or the wait list. The rendezvous stays open."""

        def decide(context: Any, _: float) -> Any:
            for members, action in (
                (context.state.participants, self._actions.REMOVE_FROM_PARTICIPANTS),
                (context.state.wait_list, self._actions.REMOVE_FROM_WAIT_LIST),
                (context.state.redundancy_list, self._actions.REMOVE_FROM_REDUNDANCY_LIST),
            ):
                if context.node in members:
                    return action
            return self._actions.FINISH

        self._run(decide, 0.0)

    def evict(self, nodes: Collection[str], round: int | None = None) -> None:
        """Expires these nodes' keep-alives now, so that torch removes them.

        `round` limits it to that round.
        """

        def decide(context: Any, _: float) -> Any:
            state = context.state
            doomed = [node for node in state.last_heartbeats if repr(node) in nodes]
            if round is not None:
                doomed = [node for node in doomed if state.round == round and node in state.participants]
            state.last_heartbeats.update(dict.fromkeys(doomed, _LONG_AGO))
            return self._actions.KEEP_ALIVE if doomed else self._actions.FINISH

        self._run(decide, 0.0)

    def advance(self, deadline: float, all_here: ViewTest, holds_back: ViewTest) -> RendezvousView:
        """Joins as far as is possible without waiting.

        `all_here` may cut torch's last call short, and `holds_back` may keep a spare from a free place.
        """
        join = dynamic_rendezvous._RendezvousJoinOp()

        def decide(context: Any, deadline: float) -> Any:
            action, state = join(context, deadline), context.state
            if action == self._actions.REMOVE_FROM_REDUNDANCY_LIST and holds_back(self._view(state)):
                age = datetime.now(timezone.utc) - state.last_heartbeats[context.node]
                due = age > context.settings.keep_alive_interval
                return self._actions.KEEP_ALIVE if due else self._actions.FINISH
            if action != self._actions.SYNC:
                return action
            ready = not state.complete and context.settings.min_nodes <= len(state.participants)
            if ready and context.node in state.participants and all_here(self._view(state)):
                return self._actions.MARK_RENDEZVOUS_COMPLETE
            return self._actions.FINISH

        self._run(decide, deadline)
        return self._view(self._holder.state)

    def close(self) -> None:
        self._run(dynamic_rendezvous._RendezvousCloseOp(), time.monotonic() + 5)

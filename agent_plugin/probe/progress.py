"""Observes process groups, sends and receives. Collectives need no wrapper, since torch records them."""

import os
import sys
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple

from . import messages, torch_compat
from .backward import BackwardPasses
from .channel import Channel, is_from_signal_handler
from .frames import Ownership, Place, walk
from .graphs import Graphs
from .group_names import GroupKey, GroupNames
from .shared_counts import FORWARDS
from .steps import Steps
from .thread_failures import ThreadFailures
from .wrapping import Finish, Observer, observe

GROUP_CALLS_KEPT = 16
UNRECORDED_STEPS = (
    20  # without DDP, after which a job that has no collective on record is taken to lack a recorder
)

Counters = dict[GroupKey, tuple[int, int]]  # (enqueued, completed)


def totals(counters: Counters) -> tuple[int, int]:
    """Returns (enqueued, completed), summed over all groups."""
    pairs = counters.values()
    return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)


class Transfer(NamedTuple):
    """A send or receive. `peer` counts within the group."""

    op: str
    group: str
    peer: int
    tag: int
    size: int
    usual: int
    place: Place | None


class Progress:
    """A rank's groups, and its counts of steps, passes and communications."""

    def __init__(
        self, channel: Channel, ownership: Ownership, on_init: Callable[[messages.InitCall, str], None]
    ) -> None:
        self._channel = channel
        self._ownership = ownership
        self._on_init = on_init
        self._printed: tuple[int, messages.Error | None] = 0, None
        self._sizes: dict[tuple[str, str, int], int] = {}
        self._countable = True
        self._only_gloo = True
        # Is told whether all groups so far use gloo, and gives what to call once the new one exists.
        self.on_group: Callable[[bool], Callable[[], None]] | None = None
        self.steps = Steps(channel)
        self.thread_failures = ThreadFailures(channel, ownership, self.steps)
        self.rank = 0
        self.forwards = 0
        self.backward_passes = BackwardPasses(channel, self.steps)
        self.graphs = Graphs(channel, self.steps)
        self.gpu_timed = False  # every asynchronous group notes when its collectives start on the GPU
        self.blocking_wait = False  # one of them has no watchdog
        self.group_names = GroupNames()
        self._has_gloo = False
        self.calls = 0  # sends, receives and group creations, begun or ended
        self.init: messages.InitCall | None = None
        self.launcher_address = ""
        self._destroyed = False
        self.left_at: messages.Frame | None = None  # the call of destroy_process_group
        self.groups: dict[str, list[int]] = {}
        self.group_calls: deque[messages.GroupCall] = deque(maxlen=GROUP_CALLS_KEPT)
        self.group_call_count = 0
        self.transfers: dict[tuple[str, int], list[int]] = {}  # (group, rank in it) -> [sent, received]
        self.transfer: Transfer | None = None
        self.retired_groups: set[GroupKey] = set()  # of an earlier init_process_group

    @property
    def asynchronous(self) -> bool:
        """Whether a group has a backend other than gloo."""
        return not self._only_gloo

    @property
    def backwards(self) -> int | None:
        return self.backward_passes.count

    @property
    def replays(self) -> int:
        return self.graphs.replays

    def global_rank(self, group: str, peer: int) -> int:
        """Returns the global rank of a group's member, or -1."""
        members = self.groups.get(group, ())
        return members[peer] if 0 <= peer < len(members) else -1

    def is_unrecorded(self) -> bool:
        """Whether the rank trains with others on an asynchronous backend, and no recorder has seen that."""
        communicates = self.steps.count >= (1 if self.forwards else UNRECORDED_STEPS)
        if not (self.asynchronous and communicates and len(self.groups.get("0", ())) > 1):
            return False
        # Where there is no gloo group, another backend may write to gloo's recorder.
        return not any(
            enqueued and not (recorder == torch_compat.GLOO_RECORDER and self._has_gloo)
            for (recorder, _), (enqueued, _) in self.counters().items()
        )

    def harmless(self, what: str) -> AbstractContextManager[None]:
        return self._channel.harmless(what)

    def counters(self) -> Counters:
        """Returns each group's counters, or none for good once the recorder has given an unknown form."""
        found = None
        if self._countable:
            with self.harmless("the count of collectives"):
                found = torch_compat.counters()
            self._countable = found is not None
        return found or {}

    def by_group_name(self, counters: Counters) -> dict[str, tuple[int, int]]:
        """Returns the counters of the groups whose names are known."""
        named: dict[str, tuple[int, int]] = {}
        # Of a group with two backends, the asynchronous one's counters come last and stay.
        for key in sorted(counters.keys() - self.retired_groups):
            if name := self.group_names.likely(key):
                named[name] = counters[key]
        return named

    def mark(self) -> tuple[int, int]:
        """Returns a value that changes with every step and collective."""
        return self.steps.count, totals(self.counters())[0]

    def watch_printed_errors(self, traceback: ModuleType) -> None:
        """Notes what `traceback.print_exc` and `logging.exception` print. Both call `print_exception`."""

        def printing(*args: Any, **_: Any) -> None:
            error = next((item for item in args[:2] if isinstance(item, Exception)), None)
            if error and self._channel.open and get_ident() == self.steps.thread:
                self._printed = self.steps.count, self._ownership.error(error)
            elif error:
                self.thread_failures.note_printed(error)

        if (traceback.__file__ or "").startswith(self._ownership.stdlib + os.sep):  # not the script's own
            observe(traceback, "print_exception", printing, self._channel)

    @property
    def printed(self) -> messages.Error | None:
        step, error = self._printed
        return error if step == self.steps.count else None

    def watch_groups(self, c10d: ModuleType) -> None:
        for name, note in (
            ("init_process_group", self._note_init),
            (torch_compat.NEW_GROUP_HELPER, self._note_group),
            ("destroy_process_group", self._note_destroy),
        ):
            with self.harmless(name):
                observe(c10d, name, _by_name(getattr(c10d, name), note), self._channel)
        if missing := torch_compat.missing_dumps():
            raise AttributeError(f"torch has no {', '.join(missing)}")

    def watch_transfers(self, _c10d: ModuleType) -> None:
        """Counts sends and receives, which gloo's recorder leaves out."""
        for name in ("send", "recv", "recv_anysource"):
            observe(torch_compat.native().ProcessGroup, name, self._counting(name), self._channel)

    def watch_forwards(self, _c10d: ModuleType) -> None:
        def preparing(*_: object, **__: object) -> None:
            self.forwards += 1
            self.steps.shared[FORWARDS] = self.forwards

        observe(torch_compat.native().Reducer, "prepare_for_backward", preparing, self._channel)

    def _until_done(
        self, call: messages.InitCall | messages.GroupCall, then: Callable[[], None] | None = None
    ) -> Finish:
        self.calls += 1

        def finish(_: object, error: BaseException | None) -> None:
            if not error:
                self.calls += 1
                call["done"] = True
                if then:
                    then()

        return finish

    def _note_init(self, arguments: dict[str, Any]) -> Finish | None:
        from urllib.parse import parse_qs, urlparse  # torch has imported it

        if self.init and self.init["done"] and not self._destroyed:
            return None  # torch refuses a second call
        url = urlparse(arguments.get("init_method") or "env://")
        query = parse_qs(url.query)

        def resolved(name: str) -> int:
            given = arguments.get(name, -1)
            if given in (-1, None):
                given = query.get(name, [os.environ.get(name.upper(), -1)])[0]
            return int(given) if str(given).lstrip("-").isdecimal() else -1

        addresses = {"env": master_address(), "tcp": url.netloc}
        backend = str(arguments.get("backend") or "")
        self.transfers, self.transfer, self.left_at = {}, None, None
        self._destroyed = False
        self.group_calls.clear()
        self.rank = max(0, resolved("rank"))
        init: messages.InitCall = {
            "rank": resolved("rank"),
            "world_size": resolved("world_size"),
            "backend": backend,
            "address": addresses.get(url.scheme, "") if arguments.get("store") is None else "",
            "launcher_address": "",
            "done": False,
            "where": self._ownership.here(),
        }
        self._on_init(init, f"file://{url.path}" if url.scheme == "file" else "")
        torch_compat.open_recorders(backend)  # only now, since `_on_init` may give them their size
        self.retired_groups = set(self.counters())
        self.init = init
        return self._until_done(init)

    def _note_group(self, arguments: dict[str, Any]) -> Finish:
        name = str(arguments["group_name"])
        members = list(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
        member = arguments["group_rank"] is not None
        backend = str(arguments["backend"])
        if member:
            self._join(name, members, backend)
        torch_compat.open_recorders(backend)
        if not torch_compat.is_gloo(backend):
            self._note_asynchronous_group()
        created = self.on_group(self._only_gloo) if self.on_group else None
        call: messages.GroupCall = {
            "name": name,
            "members": members,
            "member": member,
            "done": False,
            "where": self._ownership.here(),
        }
        self.group_calls.append(call)
        self.group_call_count += 1
        return self._until_done(call, created)

    def _join(self, name: str, members: list[int], backend: str) -> None:
        self.groups[name] = members
        self._channel.send(messages.Group(type="group", name=name, members=members))
        for recorder in torch_compat.recorders_of(backend):
            self.group_names.created(recorder, name)
            self._has_gloo |= recorder == torch_compat.GLOO_RECORDER

    def _note_asynchronous_group(self) -> None:
        """Reads the switches that NCCL reads for each new group, so those that the script sets count too."""
        timed = torch_compat.is_set(torch_compat.GPU_TIMING) or torch_compat.is_set(torch_compat.DESYNC_DEBUG)
        self.gpu_timed = timed and (self.gpu_timed or self._only_gloo)
        self.blocking_wait |= torch_compat.is_set(torch_compat.BLOCKING_WAIT)
        self._only_gloo = False

    def _note_destroy(self, arguments: dict[str, Any]) -> None:
        if arguments.get("group") in (None, sys.modules[torch_compat.C10D].GroupMember.WORLD):
            self._destroyed, self.left_at = True, self._ownership.here()

    def _count_transfer(self, name: str, group: Any, args: tuple[Any, ...]) -> Finish:
        """Counts a send or receive, and takes that back if the call raises."""
        op, column = ("send", 0) if name == "send" else ("recv", 1)
        peer, tag = (-1, args[1]) if name == "recv_anysource" else args[1:3]
        peer, tag = int(peer), int(tag)  # they may be NumPy's
        key = op, group.group_name, peer
        size, usual, previous = args[0][0].nbytes, self._sizes.get(key, 0), self.transfer
        place = next((place for place in walk(sys._getframe()) if self._ownership.is_user(place[0])), None)
        counts = self.transfers.setdefault((group.group_name, peer), [0, 0])
        counts[column] += 1
        self._sizes[key] = size
        self.transfer = Transfer(op, group.group_name, peer, tag, size, usual, place)

        def finish(_: object, error: BaseException | None) -> None:
            if error:
                counts[column] -= 1
                self._sizes[key], self.transfer = usual, previous

        return finish

    def _counting(self, name: str) -> Observer:
        def posting(group: Any, *args: Any, **_: Any) -> Finish | None:
            self.calls += 1  # before the call, since NCCL's first one for a peer blocks until that peer comes
            try:
                return self._count_transfer(name, group, args)
            except Exception as error:  # called in an unusual way, or a group with no name
                if is_from_signal_handler(error):
                    raise
                self._channel.dropped += 1
                return None

        return posting


def _by_name(function: Callable[..., object], note: Callable[[dict[str, Any]], Finish | None]) -> Observer:
    """Returns an observer that gives `note` the call's arguments by their names."""
    import inspect  # torch has imported it

    signature = inspect.signature(function)

    def observer(*args: Any, **kwargs: Any) -> Finish | None:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:  # the call itself is about to say so
            return None
        return note(arguments)

    return observer


def master_address() -> str:
    return f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"

"""Steps, process groups, sends and receives. Collectives are not wrapped: torch records those."""

import functools
import inspect
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

from . import torch_compat
from .channel import Channel, Message
from .frames import Ownership, Place, walk

GROUP_CALLS_KEPT = 16


class Transfer(NamedTuple):
    op: str
    group: str
    peer: int
    tag: int
    size: int
    usual: int
    place: Place | None


class Progress:
    def __init__(
        self, channel: Channel, ownership: Ownership, on_init: Callable[[Message, str], None]
    ) -> None:
        self._channel = channel
        self._ownership = ownership
        self._on_init = on_init
        self._stepped: set[int] = set()
        self._printed: tuple[int, Message | None] = 0, None
        self._sizes: dict[tuple[str, str, int], int] = {}
        self._countable = True
        self.steps = 0
        self.forwards = 0
        self.calls = 0  # sends, receives and group creations, begun or ended
        self.thread = threading.main_thread().ident  # the one that trains
        self.init: Message | None = None
        self.launcher_address = ""
        self.left_at: Message | None = None  # the call of destroy_process_group
        self.groups: dict[str, list[int]] = {}
        self.group_calls: deque[Message] = deque(maxlen=GROUP_CALLS_KEPT)
        self.group_call_count = 0
        self.transfers: dict[tuple[str, int], list[int]] = {}  # (group, rank in it) -> [sent, received]
        self.transfer: Transfer | None = None
        self.retired_groups: set[tuple[str, int]] = set()  # of an earlier init_process_group

    def harmless(self, what: str) -> AbstractContextManager[None]:
        return self._channel.harmless(what)

    def counters(self) -> dict[tuple[str, int], tuple[int, int]]:
        """Empty for good once torch's recorder has answered in an unknown form."""
        found = None
        if self._countable:
            with self.harmless("the count of collectives"):
                found = torch_compat.counters()
            self._countable = found is not None
        return found or {}

    def collectives(self) -> tuple[int, int]:
        """(enqueued, completed)"""
        pairs = self.counters().values()
        return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)

    def watch_optimizers(self, optimizer: ModuleType) -> None:
        def count(stepped: object, *_: object) -> None:
            # Several optimizers make one step together: the next begins when one of them comes round again.
            if not self._stepped or id(stepped) in self._stepped or len(self._stepped) > 64:
                self.steps += 1
                self.thread = threading.get_ident()
                self._stepped.clear()
            self._stepped.add(id(stepped))

        with self.harmless("optimizer steps"):
            optimizer.register_optimizer_step_post_hook(torch_compat.outside_graphs(count))

    def watch_printed_errors(self) -> None:
        """`traceback.print_exc` and `logging.exception` both end here."""
        print_exception = traceback.print_exception

        @functools.wraps(print_exception)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            error = next((item for item in args[:2] if isinstance(item, Exception)), None)
            if error and self._channel.open and threading.get_ident() == self.thread:
                with self._channel.harmless("an exception"):
                    self._printed = self.steps, self._ownership.error(error)
            print_exception(*args, **kwargs)

        traceback.print_exception = wrapper

    @property
    def printed(self) -> Message | None:
        step, error = self._printed
        return error if step == self.steps else None

    def watch_groups(self, c10d: ModuleType) -> None:
        for name, note in (
            ("init_process_group", self._note_init),
            (torch_compat.NEW_GROUP_HELPER, self._note_group),
            ("destroy_process_group", self._note_destroy),
        ):
            with self._channel.harmless(name):
                setattr(c10d, name, self._noting(getattr(c10d, name), note))
        native = torch_compat.native()
        with self.harmless("collectives"):
            if missing := torch_compat.missing_dumps():
                raise AttributeError(f"torch has no {', '.join(missing)}")
        with self.harmless("sends and receives"):
            for name in ("send", "recv", "recv_anysource"):  # gloo's recorder leaves these out
                setattr(native.ProcessGroup, name, self._counting(getattr(native.ProcessGroup, name), name))
        with self.harmless("DDP's forward passes"):
            prepare = native.Reducer.prepare_for_backward

            def prepare_for_backward(*args: object, **kwargs: object) -> object:
                self.forwards += 1
                return prepare(*args, **kwargs)

            native.Reducer.prepare_for_backward = prepare_for_backward

    def _noting(
        self, function: Callable[..., Any], note: Callable[[dict[str, Any]], Message | None]
    ) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = None
            with self._channel.harmless(function.__name__):
                call = note(signature.bind_partial(*args, **kwargs).arguments)
            self.calls += call is not None
            result = function(*args, **kwargs)
            if call is not None:
                self.calls += 1
                call["done"] = True
            return result

        return wrapper

    def _here(self) -> Message | None:
        return self._ownership.where(walk(sys._getframe()))

    def _note_init(self, arguments: dict[str, Any]) -> Message | None:
        if self.init and self.init["done"] and not self.left_at:
            return None  # torch refuses a second call
        url = urlparse(arguments.get("init_method") or "env://")
        query = parse_qs(url.query)

        def resolved(name: str) -> int:
            given = arguments.get(name, -1)
            return int(
                given if given not in (-1, None) else query.get(name, [os.environ.get(name.upper(), -1)])[0]
            )

        addresses = {"env": master_address(), "tcp": url.netloc}
        self.retired_groups = set(self.counters())
        self.transfers, self.transfer, self.left_at = {}, None, None
        self.group_calls.clear()
        init: Message = {
            "rank": resolved("rank"),
            "world_size": resolved("world_size"),
            "backend": str(arguments.get("backend") or ""),
            "address": addresses.get(url.scheme, "") if arguments.get("store") is None else "",
            "done": False,
            "where": self._here(),
        }
        self._on_init(init, f"file://{url.path}" if url.scheme == "file" else "")
        self.init = init
        return init

    def _note_group(self, arguments: dict[str, Any]) -> Message:
        name = str(arguments["group_name"])
        members = list(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
        member = arguments["group_rank"] is not None
        if member:
            self.groups[name] = members
        call: Message = {
            "name": name,
            "members": members,
            "member": member,
            "done": False,
            "where": self._here(),
        }
        self.group_calls.append(call)
        self.group_call_count += 1
        return call

    def _note_destroy(self, arguments: dict[str, Any]) -> None:
        if arguments.get("group") in (None, sys.modules[torch_compat.C10D].GroupMember.WORLD):
            self.left_at = self._here() or {}

    def _counting(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        op, column = ("send", 0) if name == "send" else ("recv", 1)

        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            work = method(group, *args, **kwargs)
            try:
                peer, tag = (-1, args[1]) if name == "recv_anysource" else args[1:3]
                self.transfers.setdefault((group.group_name, peer), [0, 0])[column] += 1
                size, usual = args[0][0].nbytes, self._sizes.get((op, group.group_name, peer), 0)
                self._sizes[op, group.group_name, peer] = size
                place = next(
                    (place for place in walk(sys._getframe(1)) if self._ownership.is_user(place[0])), None
                )
                self.transfer = Transfer(op, group.group_name, peer, tag, size, usual, place)
            except Exception:  # called in an unusual way, or a group with no name
                self._channel.dropped += 1
            self.calls += 1
            return work

        return wrapper


def master_address() -> str:
    return f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"

"""What a probe sends."""

from typing import Any, Literal

import msgspec

from agent_plugin.probe.frames import Place


class Message(msgspec.Struct, tag_field="type", tag=str.lower):
    pass


class Hello(Message):
    worker: str
    pid: int
    stdlib: str
    placement: dict[str, str] = {}  # these two only under `watch`
    spawn_index: int | None = None


class Joining(Message):
    """The process calls init_process_group. -1 stands for what the call leaves open."""

    rank: int
    world_size: int
    address: str
    placement: dict[str, str]


class Script(Message):
    folder: str


class Stderr(Message):
    """The script has asked faulthandler to write to its stderr."""

    path: str  # of that stream


class Tick(Message):
    time: float = 0.0  # like `first_step` and `last_step`, by the host's monotonic clock
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    first_step: float = 0.0
    last_step: float = 0.0
    training: float = 0.0  # these two as in `TimeSpent`
    saves: float = 0.0
    paused: bool = False  # for a save, an evaluation, or whatever makes this step unusually long
    enqueued: int = 0
    completed: int = 0
    calls: int = 0
    forwards: int = 0
    stack: int = 0  # a hash of the training thread's stack
    where: Place | None = None
    waiting: bool = False
    pending_at: Place | None = None  # its innermost line, if a collective is pending and that is not torch's
    importing: bool = True
    joining: bool = False  # inside init_process_group
    dropped: int = 0

    @property
    def issued(self) -> int:
        return self.step + self.enqueued + self.calls


class Evidence(Message, tag="snapshot"):
    request: int  # 0 where nobody asked
    reason: Literal["request", "crash", "exit"]
    snapshot: dict[str, Any]


class Report(Message, tag="event"):
    event: dict[str, Any]


class Ending(Message):
    frames: list[dict[str, Any]]
    signal: int = 0
    code: int | None = None


decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(
    Hello | Joining | Script | Stderr | Tick | Evidence | Report | Ending
)

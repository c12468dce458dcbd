"""Defines the tick, a message that a probe sends a few times a second."""

import msgspec

from agent_plugin.probe.frames import Place
from agent_plugin.probe.host_calls import HostCall


class Tick(msgspec.Struct, tag_field="type", tag="tick"):
    """A sample of one rank's counters and of where its training thread is."""

    time: float = 0.0  # like `first_step` and `last_step`, by the host's monotonic clock
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    first_step: float = 0.0
    last_step: float = 0.0
    training: float = 0.0  # seconds, like `saves`; see `TimeSpent`
    saves: float = 0.0
    paused: bool = False  # for a save, an evaluation, or whatever makes this step unusually long
    enqueued: int = 0
    completed: int = 0
    calls: int = 0
    forwards: int = 0
    stack: int = 0  # a hash of the training thread's stack
    user_frames: tuple[Place, ...] = ()  # the user's part of that stack, innermost first; only a few
    step_frames: tuple[Place, ...] = ()  # the same at a recent step or graph replay
    thread_id: int = 0  # the kernel's, of the training thread; 0 stands for the main thread
    waiting: bool = False  # its stack shows that it waits for other ranks
    in_flight: bool = False  # a collective, send or receive has been issued and has not finished
    host_call: HostCall = ""
    evaluating: bool = False  # a model has been put into eval mode since the last step, and still is in it
    exiting: bool = False  # the script has ended, and Python waits for its other threads
    out_of_inputs: bool = False  # under torch's `Join`, it only answers the collectives of ranks that go on
    importing: bool = True
    joining: bool = False  # inside init_process_group
    dropped: int = 0
    backwards: int | None = None  # these four as in `Snapshot`
    replays: int = 0
    asynchronous: bool = False
    gpu_timed: bool = False
    blocking_wait: bool = False  # TORCH_NCCL_BLOCKING_WAIT is set, under which NCCL's counters stand still
    counters: dict[str, tuple[int, int]] = {}  # a group's name -> (enqueued, completed)

    @property
    def where(self) -> Place | None:
        """The innermost line of the user's that the training thread is in."""
        return self.user_frames[0] if self.user_frames else None

    @property
    def issued(self) -> int:
        return self.step + self.enqueued + self.calls + self.replays

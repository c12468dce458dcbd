"""Defines the requests that the monitor sends to a probe."""

from typing import Literal, TypedDict

from .messages import SaveStage


class Variables(TypedDict):
    """Variables of the training thread's frame that is in a polling loop."""

    file: str
    function: str
    first_line: int  # of the loop
    last_line: int
    names: list[str]  # such as `self.lock_file_path`
    local: bool  # the frame's locals may be read, and not only its globals


class SnapshotRequest(TypedDict):
    type: Literal["snapshot"]
    id: int
    variables: Variables | None


class GpuTimesRequest(TypedDict):
    type: Literal["gpu_times"]
    since: float  # by the host's monotonic clock


class CloseLookRequest(TypedDict):
    """Asks the probe to time more steps than usual for a while, and to sample the training thread's lines."""

    type: Literal["close_look"]
    seconds: float
    samples: int


class LastSave(TypedDict):
    """The latest save that an earlier round of the job has made just in time."""

    round: int
    step: int
    # With the earliest and the latest time of change that a rank has seen, since several may write one file.
    files: dict[str, tuple[float, float]]


class SaveOrder(TypedDict):
    """One stage of a save; see `agent_plugin/saving/attempt.py`."""

    type: Literal["save"]
    stage: SaveStage
    token: str  # names the attempt, and is the same on all ranks
    step: int  # for `meet` the worker's own count; for `call` and `rescue` the job's step
    seconds: float  # for which the rank may be kept from training
    last: LastSave | None


class HoldersRequest(TypedDict):
    """Asks the probe to find the script's variables that grow from step to step."""

    type: Literal["holders"]


class ProfileOrder(TypedDict):
    """Asks the probe to record the next steps with torch.profiler."""

    type: Literal["profile"]
    command: str  # its id
    steps: int
    deadline: float  # for the step after which it begins, by the host's monotonic clock
    longest_step: float  # seconds without a step after which the recording ends
    room: int  # bytes by which the process may grow while it records


Request = HoldersRequest | ProfileOrder | SnapshotRequest | GpuTimesRequest | CloseLookRequest | SaveOrder

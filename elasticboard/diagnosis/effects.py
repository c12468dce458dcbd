"""Errors that only say that a peer has gone or is late. They are effects, and the cause is elsewhere."""

import re

from elasticboard.events import Error

_PEER_GONE = re.compile(
    r"connection (closed|reset|was likely closed|refused)|broken pipe|connectFullMesh|socket closed"
    r"|remote process exit|ncclRemoteError|communicator was aborted|failed to (recv|send)|read error",
    re.I,
)
_TIMED_OUT = re.compile(r"timed out|timeout|failed to pass monitoredBarrier", re.I)
_DISTRIBUTED = re.compile(r"gloo|nccl|c10d|tcpstore|monitoredBarrier", re.I)


def _from_torch(error: Error) -> bool:
    """A dataset's own connection may be reset too, and that is a cause."""
    inside = bool(error.frames) and "/torch/distributed/" in error.frames[0].file
    return error.type.startswith("Dist") or inside or bool(_DISTRIBUTED.search(error.message))


def _says(error: Error, pattern: re.Pattern[str]) -> bool:
    """A script may catch torch's error and raise one of its own."""
    return any(_from_torch(link) and pattern.search(link.message) for link in (error, *error.causes))


def is_timeout(error: Error) -> bool:
    return _says(error, _TIMED_OUT)


def is_effect(error: Error) -> bool:
    return is_timeout(error) or _says(error, _PEER_GONE)

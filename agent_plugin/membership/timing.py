"""Chooses the rendezvous's intervals. They grow with the job's size, to keep the store's load level."""

from dataclasses import dataclass

from torch.distributed.elastic.rendezvous import RendezvousParameters

SILENCE = 10.0  # seconds without a heartbeat before a node is lost; outlasts a swap storm or a long GC
POLLS_PER_SECOND = 1_000  # at the store, by all nodes together


@dataclass(frozen=True)
class Timing:
    """Intervals and time-outs, in seconds."""

    poll: float  # seconds between reads of the store while something is expected
    silence: float  # seconds without a heartbeat before a node is lost
    join: float  # seconds for the store to answer, and for a round to form
    queue: float = 0.0  # more seconds for a round to form, where nodes may wait in a scheduler's queue

    @property
    def for_round(self) -> float:
        return self.join + self.queue

    @property
    def idle_poll(self) -> float:
        return max(self.poll, 0.1)

    @property
    def review(self) -> float:
        """The seconds between reads of the job's exclusions."""
        return max(1.0, 10 * self.poll)

    @property
    def beat(self) -> float:
        """The seconds between heartbeats."""
        return self.silence / 12


def tune(params: RendezvousParameters) -> Timing:
    """Returns the timing for a job of this size, and sets defaults for what --rdzv-conf leaves open."""
    nodes, config = params.max_nodes, params.config
    chosen = "keep_alive_interval" in config or "keep_alive_max_attempt" in config
    # torch's keep-alive rewrites the whole rendezvous state, so many nodes must send it rarely.
    config.setdefault("keep_alive_interval", max(5, nodes // 10))
    config.setdefault("last_call_timeout", min(30, 3 + nodes // 4))
    expiry = _seconds(params, "keep_alive_interval", 5) * _seconds(params, "keep_alive_max_attempt", 3)
    fallback = _seconds(params, "timeout", 900) if params.backend == "static" else 600
    return Timing(
        poll=min(2.0, max(0.025, nodes / POLLS_PER_SECOND)),
        silence=expiry if chosen else max(SILENCE, nodes / 50),
        join=_seconds(params, "join_timeout", fallback),
        queue=params.get_as_int("queue_timeout") or 0,
    )


def _seconds(params: RendezvousParameters, key: str, default: int) -> int:
    value = params.get_as_int(key, default) or 0
    if value <= 0:
        raise ValueError(f"--rdzv-conf {key} must be positive, not {value}.")
    return value

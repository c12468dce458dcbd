"""Reads a process's rank and world size from its launcher's environment variables."""

from collections.abc import Mapping
from dataclasses import dataclass

from agent_plugin.observer.command import int_or
from agent_plugin.probe import contract
from elasticboard import events as ev


@dataclass(frozen=True)
class World:
    """What all ranks of one round have in common."""

    size: int
    master: str
    run_id: str = ""

    @classmethod
    def of(cls, size: int, placement: Mapping[str, str], address: str = "") -> "World":
        from_environment = f"{placement.get('MASTER_ADDR', '')}:{placement.get('MASTER_PORT', '')}"
        master = (address or from_environment).rpartition("@")[2]
        return cls(size, "" if master == ":" else master, placement.get("TORCHELASTIC_RUN_ID", ""))


def round_started(
    world: World, ranks: list[int], placement: Mapping[str, str], restarts: int = 0
) -> ev.RoundStarted:
    """Returns the event for this node's part in a round.

    Where the launcher does not number the nodes, they are taken to be equal in size.
    """
    return ev.RoundStarted(
        group_rank=int_or(
            placement.get("GROUP_RANK") or placement.get("NODE_RANK"), min(ranks) // len(ranks)
        ),
        nodes=int_or(placement.get("GROUP_WORLD_SIZE"), -(-world.size // len(ranks))),
        world_size=world.size,
        ranks=tuple(sorted(ranks)),
        restarts=restarts,
        master=world.master,
    )


@dataclass(frozen=True)
class Claim:
    """The rank and the world that a process appears to have."""

    rank: int
    world: World


def task_of(placement: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns the process's number among a scheduler's tasks, and their count."""
    pairs = (
        (placement.get(number, ""), placement.get(count, "")) for number, count in contract.TASK_VARIABLES
    )
    return next(((int(one), int(of)) for one, of in pairs if one.isdecimal() and of.isdecimal()), None)


def launched_as(placement: Mapping[str, str]) -> Claim | None:
    """Returns the rank that a launcher has given to the process, if any.

    Launchers of ranks set all three variables. One that is itself started with RANK has no LOCAL_RANK.
    """
    if not all(placement.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return None
    return Claim(int(placement["RANK"]), World.of(int(placement["WORLD_SIZE"]), placement))


def ranks_on_node(placement: Mapping[str, str]) -> range:
    """Returns all ranks that the process's launcher has started, where that says so."""
    lowest = int_or(placement.get("RANK"), 0) - int_or(placement.get("LOCAL_RANK"), 0)
    return range(max(lowest, 0), lowest + int_or(placement.get("LOCAL_WORLD_SIZE"), 0))

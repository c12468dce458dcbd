"""What a node's workers run with, for comparing one job with another."""

from elasticboard.events.base import Event


class NodeSetup(Event, frozen=True):
    """What the node's first rank had at its first step. A later round has one only after a change."""

    versions: dict[str, str] = {}  # of Python, CUDA, NCCL, and some well-known packages that it has loaded
    settings: dict[str, str] = {}  # of torch's, the size of the model, and a checksum of the script
    env: dict[str, str] = {}  # allow-listed variables only, with those that the script has set
    hardware: dict[str, str] = {}

    def describe(self) -> str:
        return "Runs with " + ", ".join(f"{name} {version}" for name, version in self.versions.items())

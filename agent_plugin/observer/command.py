"""Reads a job's settings from its launcher's command line. The rest may hold secrets, and is not logged."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent_plugin.startup.identity import launch_key

_LAUNCHERS = ("torch.distributed.", "accelerate.", "deepspeed.")


@dataclass(frozen=True)
class Launch:
    """What a command line says of its job, with defaults for the rest."""

    name: str
    script: str
    endpoint: str
    run_id: str
    min_nodes: int
    max_nodes: int
    nproc: int
    max_restarts: int

    @property
    def key(self) -> str | None:
        """A key that is equal on all nodes and in all rounds of an elastic job."""
        if not self.endpoint or self.max_nodes < 2:
            return None
        return launch_key("rendezvous", global_address(self.endpoint), self.run_id, self.max_nodes)


def global_address(address: str) -> str:
    """Returns the address with this host's name in place of loopback, so that it means the same on every
    host.
    """
    host, _, port = address.rpartition(":")
    local = host.strip("[]") in ("localhost", "::1", "0.0.0.0", "") or host.startswith("127.")
    return f"{socket.gethostname()}:{port}" if local and port else address


def int_or(text: str | None, default: int) -> int:
    """Returns the text as a non-negative integer, or `default` if it is none."""
    return int(text) if text and text.isdecimal() else default


def _script(words: Sequence[str]) -> tuple[int, str]:
    """Returns the index and name of the script or module in a command line."""
    for index, word in enumerate(words):
        module = index and words[index - 1] in ("-m", "--module") and not word.startswith(("-", *_LAUNCHERS))
        if module or (
            word.endswith((".py", ".sh")) and not word.startswith("-") and not set(word) & {" ", "="}
        ):
            return index, word
    return len(words), os.path.basename(words[0]) if words else "job"


def read_flags(words: Sequence[str]) -> dict[str, str]:
    """Returns a command line's flags. `--some-flag=value` and `--some_flag value` both give `some_flag`."""
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, joined, value = word[2:].partition("=")
            flags[name.replace("-", "_")] = value if joined else following
    return flags


def read_launch(words: Sequence[str], environment: Mapping[str, str]) -> Launch:
    """Reads torchrun's flags, from before the script or from their PET_ variables."""
    end, script = _script(words)
    flags = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    flags |= read_flags(words[:end])
    least, _, most = flags.get("nnodes", "").partition(":")
    return Launch(
        name=os.path.basename(script).removesuffix(".py").removesuffix(".sh"),
        script=script,
        endpoint=flags.get("rdzv_endpoint", "").rpartition("@")[2],
        run_id=flags.get("rdzv_id", ""),
        min_nodes=int_or(least, 1),
        max_nodes=int_or(most or least, 1),
        nproc=int_or(flags.get("nproc_per_node"), 1),
        max_restarts=int_or(flags.get("max_restarts"), 0),
    )

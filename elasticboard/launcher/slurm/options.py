"""What to ask Slurm for."""

import re
import shlex
from collections.abc import Sequence

from msgspec import Struct

# Slurm's formats: minutes, minutes:seconds, hours:minutes:seconds, and days-hours[:minutes[:seconds]].
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", re.ASCII)
_NO_LIMIT = ("infinite", "unlimited")
# Each would break the rule that one node is one batch job, which the supervisor knows by name and signals.
_OURS = {
    "--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node", "--job-name", "-J", "--array", "-a", "--signal",
    "--output", "-o", "--chdir", "-D", "--wait", "-W", "--clusters", "-M", "--wrap", "--test-only",
}  # fmt: skip
SUPERVISOR_PLACES = ("auto", "here", "job")


def seconds_of(time: str) -> int | None:
    """Returns the seconds of one of Slurm's time limits, or None for no limit. Raises ValueError."""
    if not time or time.lower() in _NO_LIMIT:
        return None
    if not (match := _TIME.fullmatch(time)):
        raise ValueError(
            f"time must be one of Slurm's limits, such as '90', '12:00:00' or '2-0', not {time!r}."
        )
    numbers = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))
    return seconds or None


def split_directive(directive: str) -> tuple[str, str]:
    """Returns the flag and the value of a directive such as `--mem=8G`, `--mem 8G` or `-C h100`."""
    if not directive.startswith("--"):
        return directive[:2], directive[2:].strip()
    flag, *value = re.split(r"=|\s+", directive, maxsplit=1)
    return flag, "".join(value)


def _check_directives(name: str, directives: tuple[str, ...]) -> None:
    for directive in directives:
        flag, _ = split_directive(directive)
        if not re.fullmatch(r"--[a-z][a-z-]*|-[A-Za-z]", flag) or not directive.isprintable():
            raise ValueError(f"Each of {name} is one flag of sbatch, such as '--mem=64G', not {directive!r}.")
        if flag in _OURS:
            raise ValueError(
                f"{name} cannot have {flag}, since each node is submitted as a batch job of its own."
            )


class SlurmOptions(Struct, frozen=True, kw_only=True):
    """The resources of each node, and how it is set up. Invalid values raise ValueError."""

    gpus_per_node: int = 0
    cpus_per_node: int = 0  # 0 leaves it to Slurm, as an empty string does below
    memory: str = ""
    time: str = ""
    partition: str = ""
    account: str = ""
    qos: str = ""
    directives: tuple[str, ...] = ()  # more flags of sbatch
    setup: tuple[str, ...] = ()  # lines of bash that run before the agent
    program: tuple[str, ...] = ()  # what runs elasticboard on a node; default: this Python
    supervisor: str = "auto"  # one of SUPERVISOR_PLACES
    supervisor_directives: tuple[str, ...] = ()
    supervisor_address: str = ""  # at which the nodes reach it; default: its host's name

    def __post_init__(self) -> None:
        for name in ("gpus_per_node", "cpus_per_node"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise ValueError(f"{name} must be a whole number, not {value!r}.")
        for name in ("memory", "time", "partition", "account", "qos", "supervisor_address"):
            if not isinstance(value := getattr(self, name), str) or not value.isprintable():
                raise ValueError(f"{name} must be one line of text, not {value!r}.")
        seconds_of(self.time)
        _check_directives("directives", self.directives)
        _check_directives("supervisor_directives", self.supervisor_directives)
        if self.supervisor not in SUPERVISOR_PLACES:
            raise ValueError(
                f"supervisor must be one of {', '.join(SUPERVISOR_PLACES)}, not {self.supervisor!r}."
            )

    def shared_flags(self) -> list[tuple[str, str]]:
        """Returns the flags of sbatch, with their values, that hold for the supervisor's job too."""
        flags = {
            "--partition": self.partition,
            "--account": self.account,
            "--qos": self.qos,
            "--time": self.time,
        }
        return [(flag, value) for flag, value in flags.items() if value]

    def node_flags(self) -> list[tuple[str, str]]:
        """Returns the flags of sbatch for a node, with their values. A later one wins."""
        sizes = {
            "--gpus-per-node": self.gpus_per_node,
            "--cpus-per-task": self.cpus_per_node,
            "--mem": self.memory,
        }
        given = [(flag, str(value)) for flag, value in sizes.items() if value]
        return [*self.shared_flags(), *given, *map(split_directive, self.directives)]

    def excluded_hosts(self) -> list[str]:
        """Returns the machines that the directives keep away from, as Slurm's host lists."""
        return [value for flag, value in self.node_flags() if flag in ("--exclude", "-x")]


def words_of(command: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the words of a command that is given as a list, or as one string in a shell's syntax."""
    return tuple(shlex.split(command) if isinstance(command, str) else map(str, command))

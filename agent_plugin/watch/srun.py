"""Rewrites `watch -- srun …` as `srun … watch -- …`, since a watcher must be on its ranks' host."""

import re
import shutil
import subprocess
from collections.abc import Sequence

from agent_plugin.observer.errors import CannotObserve

_OPTION = re.compile(r"^ +(?:-(\w), +)?--([\w-]+)(=?)", re.M)
_INSTEAD = "Put `watch` inside it: srun OPTIONS elasticboard watch -- PROGRAM"


def _usage(srun: str) -> str:
    try:
        done = subprocess.run([srun, "--help"], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotObserve(f"`srun --help` failed: {error}. {_INSTEAD}") from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise CannotObserve(f"`srun --help` failed: {reason}. {_INSTEAD}")
    return done.stdout


def program_index(words: Sequence[str], usage: str) -> int | None:
    """Returns where srun's options end, judging by its own --help, or None if that cannot be told."""
    options = _OPTION.findall(usage)
    long = {name: bool(equals) for _, name, equals in sorted(options, key=lambda option: option[2])}
    short = {letter: bool(equals) for letter, _, equals in options if letter}
    index = 1
    # `takes` holds the possible answers to "is the next word this option's value?"
    while index < len(words) and (word := words[index]).startswith("-") and word != "--":
        if "=" in word or index + 1 == len(words) or words[index + 1].startswith("--"):
            takes = {False}
        elif word.startswith("--"):
            abbreviated = {value for name, value in long.items() if name.startswith(word[2:])}
            takes = {long[word[2:]]} if word[2:] in long else abbreviated
        else:
            switches = "".join(letter for letter, valued in short.items() if not valued)
            rest = word[1:].lstrip(switches)  # in `-lN2` the value is joined, as is the optional one of `-K1`
            takes = {short.get(rest, False)} if word[1:2] in short else set()
        if len(takes) != 1:
            return None
        index += 2 if takes.pop() else 1
    if words[index : index + 1] == ["--"]:
        index += 1
    return index if index < len(words) else None


def with_watch_inside(words: list[str], watch: list[str]) -> list[str]:
    """Returns the srun command with `watch` put between its options and its program."""
    if ":" in words or "--multi-prog" in words:
        raise CannotObserve(f"This srun starts several programs. {_INSTEAD}")
    index = program_index(words, _usage(words[0]))
    if index is None or not shutil.which(words[index]):
        raise CannotObserve(f"Cannot find the program after srun's options. {_INSTEAD}")
    return [*words[:index], *watch, "--", *words[index:]]

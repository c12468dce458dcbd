"""`watch -- srun …` becomes `srun … watch -- …`: a watcher must be on the host of its ranks."""

import re
import subprocess
from collections.abc import Sequence

from agent_plugin.watch.errors import CannotObserve

_OPTION = re.compile(r"^ +(?:-(\w), +)?--([\w-]+)(=?)", re.M)
_INSTEAD = "Put `watch` inside it: srun OPTIONS elasticboard watch -- PROGRAM"


def _usage(srun: str) -> str:
    try:
        return subprocess.run([srun, "--help"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def program_index(words: Sequence[str], usage: str) -> int | None:
    """Where srun's options end, by its own --help. None if that cannot be told."""
    options = _OPTION.findall(usage)
    long = {name: bool(equals) for _, name, equals in options}
    short = {letter: bool(equals) for letter, _, equals in options if letter}
    index = 1
    while index < len(words) and (word := words[index]).startswith("-") and word != "--":
        if "=" in word or index + 1 == len(words) or words[index + 1].startswith("--"):
            takes = {False}
        elif word.startswith("--"):
            abbreviated = {value for name, value in long.items() if name.startswith(word[2:])}
            takes = {long[word[2:]]} if word[2:] in long else abbreviated
        else:
            last = next((at for at in range(1, len(word)) if short.get(word[at], True)), 0)
            takes = {last == len(word) - 1} if not last or word[last] in short or last > 1 else set()
        if len(takes) != 1:
            return None
        index += 1 + takes.pop()
    index += words[index : index + 1] == ["--"]
    return index if index < len(words) else None


def turned_inside_out(words: list[str], watch: list[str]) -> list[str]:
    if ":" in words or "--multi-prog" in words:
        raise CannotObserve(f"This srun starts several programs. {_INSTEAD}")
    if (index := program_index(words, _usage(words[0]))) is None:
        raise CannotObserve(f"Cannot tell where srun's options end. {_INSTEAD}")
    return [*words[:index], *watch, "--", *words[index:]]

"""Reads the end of a log for signs that the script kept training or finished, which no launcher prints."""

import re
from typing import NamedTuple

from elasticboard.importers.text.prefixes import lines

LAST_LINES = 60  # after its last step, a script may still print a summary
LINES_BEFORE = 5  # a batch script prints its "done" after a crash too, so these must show no trouble
MAX_LINE = 1_000  # characters of each
PROGRESS = re.compile(r"(?i)\b(?:loss|step|epoch|iter|iteration)\W{1,3}\d")
MILD = re.compile(r"WARNING|[Ww]arning:|[Rr]etrying")  # whoever prints a failure like that means to go on
_STEP = re.compile(r"(?i)\b(?:step|epoch|iter|iteration)\W{1,3}\d")
_STARTED = re.compile(r"Setting OMP_NUM_THREADS|NCCL INFO|\[Gloo\] Rank \d|\d(?:it/s|s/it)\b")
_FINISHED = re.compile(
    r"(?i)\b(?:training|run|job) (?:is |has |was )?(?:successfully )?(?:complete|completed|finished|done)\b"
    r"|\b(?:finished|done|completed) training\b|`?Trainer\.fit`? stopped|'train_runtime'|\btrain_runtime +="
    r"|after training is done|Process \d{1,9} exits successfully|Job '\S{1,80}' succeeded"
)
_DONE = re.compile(r"(?i)^\W{0,20}(?:\[?rank ?\d{1,7}\W{0,4})?(?:all )?(?:done|finished)\W{0,20}$")
_COUNTED = re.compile(
    r"(?i)\b(?:epoch|step|iter|iteration|batch)\W{1,3}(\d{1,12})(?: ?(?:/|of) ?(\d{1,12}))?"
)
_TROUBLE = re.compile(
    r"(?i)error(?!\w|[ :=]{1,3}\d{1,3}\.\d)|\bfail|fatal|abort|killed|terminated|exception|core dumped"
    r"|\b(?:code|status)\W{1,3}[1-9]"
)
# What a healthy job prints as it ends. A full progress bar is drawn once more when it is closed.
_NOISE = re.compile(r"(?i)NCCL INFO|warn|100%\|")
_IGNORED_EXCEPTION = re.compile(
    r"Exception ignored in.*\n.*Traceback.*\n(?:.*File \".*\n(?:.*  .*\n){0,2})+.*"
)


class TailLine(NamedTuple):
    following: int  # how many lines come after it
    text: str


def _last_lines(tail: str) -> list[TailLine]:
    """Returns the last lines in reverse, without prefixes, redrawn progress bars and finalizers' failures."""
    end = "\n".join(
        line[-MAX_LINE:] for line in tail.removesuffix("\n").rsplit("\n", LAST_LINES)[-LAST_LINES:]
    )
    kept = _IGNORED_EXCEPTION.sub(lambda found: "\n" * found[0].count("\n"), end).split("\n")
    written = ([line.text.strip() for line in lines(raw)] for raw in reversed(kept))
    return [TailLine(following, texts[-1]) for following, texts in enumerate(written) if texts]


def _is_last_step(text: str) -> bool:
    """Whether the line has a result, and all its counters are at their ends: `step 900/900 loss 0.1`."""
    counts = _COUNTED.findall(text)
    has_result = bool(re.search(r"(?i)loss\W{1,3}\d", text)) and "%|" not in text
    return has_result and bool(counts) and all(done == total for done, total in counts)


def _is_trouble(text: str) -> bool:
    return bool(_TROUBLE.search(text)) and not _NOISE.search(text)


def finishing_line(tail: str) -> TailLine | None:
    """Returns the line that tells of a good end. Neither a further step nor any trouble may follow it."""
    last = _last_lines(tail)
    for index, line in enumerate(last):
        earlier = [item.text for item in last[index + 1 :]]
        if _is_trouble(line.text):
            break
        # A bare "Done" also ends a download, so it must follow training and be the last line.
        is_done = _DONE.search(line.text) and any(map(_STEP.search, earlier))
        is_done = is_done and all(_NOISE.search(item.text) for item in last[:index])
        is_of_one_epoch = any(total not in ("", done) for done, total in _COUNTED.findall(line.text))
        if is_done or _is_last_step(line.text) or (_FINISHED.search(line.text) and not is_of_one_epoch):
            return None if any(map(_is_trouble, earlier[:LINES_BEFORE])) else line
        if _STEP.search(line.text) and not _NOISE.search(line.text):
            break
    return None


def last_sign_of_life(tail: str) -> TailLine | None:
    """Returns the last line that shows a job at work, unless trouble follows it."""
    for line in _last_lines(tail):
        if _is_trouble(line.text):
            break
        if _STEP.search(line.text) or _STARTED.search(line.text):
            return line
    return None


def lines_since_training(tail: str, steps: int) -> int | None:
    """Returns how many lines follow the first of the last `steps` lines of progress, if it has so many."""
    found = [progress.start() for progress in _STEP.finditer(tail)]
    following = sorted({tail.count("\n", start) - 1 for start in found[-4 * steps :]})
    return following[steps - 1] if len(following) >= steps else None

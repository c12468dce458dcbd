"""`elasticboard doctor`: runs the checks, prints their result and exits."""

import atexit
import contextlib
import os
import shutil
import signal
import sys
import textwrap
import traceback
from typing import NoReturn

from agent_plugin.doctor.result import EXIT_CODES, Check, Result, Status
from elasticboard.cli.printing import complain, say, say_json
from elasticboard.log import LogError

COULD_NOT_CHECK = EXIT_CODES["incomplete"]
MAX_PROBLEMS = 8  # of one check that are printed; --json has all
_LABELS: dict[Status, str] = {
    "ok": "ok",
    "skipped": "-",
    "warning": "warning",
    "incomplete": "UNKNOWN",
    "failed": "FAILED",
}


def _lines(check: Check, width: int) -> list[str]:
    rows = [] if check.problems else [(_LABELS[check.status], check.name, check.summary)]
    for problem in check.problems[:MAX_PROBLEMS]:
        rows += [
            (_LABELS[problem.severity], check.name, problem.summary),
            ("", "", f"Next: {problem.advice}"),
        ]
    if more := check.problems[MAX_PROBLEMS:]:
        rows.append(("", "", f"And {len(more):,} more, which --json lists."))
    lines = []
    for label, name, text in rows:
        start = f"{label:<8} {name:<11} "
        lines += textwrap.wrap(
            text,
            width,
            initial_indent=start,
            subsequent_indent=" " * len(start),
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def describe(result: Result, width: int) -> str:
    """Returns the result as a table of checks, and the verdict."""
    return "\n".join(
        [*(line for check in result.checks for line in _lines(check, width)), "", result.summary]
    )


def _examine(argv: list[str]) -> int:
    # torch warns, with a C++ stack, of every connection to a store that ends.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from agent_plugin.doctor import main, options

    chosen = options.parse(argv)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with main.examination(chosen) as result, contextlib.suppress(BrokenPipeError):
        if chosen.json:
            say_json(result)
        else:
            say(describe(result, min(110, max(60, shutil.get_terminal_size((110, 0)).columns))))
    return EXIT_CODES[result.verdict]


def main(argv: list[str]) -> NoReturn:
    code = COULD_NOT_CHECK
    try:
        code = _examine(argv)
    except SystemExit as leaving:
        code = int(leaving.code or 0)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except (ValueError, LogError, ImportError) as error:
        complain(error)
    except Exception:  # Python's own exit code would say that a node is unfit
        traceback.print_exc()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # Threads may be stuck in a store or a mount that never answers; a normal exit would abort on them.
    os._exit(code)

"""Sets the watcher up around a command."""

import os
import shutil
import socket
import sys
from typing import NoReturn

from agent_plugin.monitor.safety import harmless
from agent_plugin.observer.command import int_or, read_launch
from agent_plugin.observer.errors import CannotObserve
from agent_plugin.observer.options import Options
from agent_plugin.startup.environment import recorded
from agent_plugin.startup.identity import launch_key, node_name, scheduled_name
from agent_plugin.watch import srun
from agent_plugin.watch.relay import Relay, exit_like
from agent_plugin.watch.watcher import Watcher
from elasticboard.events import NodeStarted
from elasticboard.log import Recorder, open_log
from elasticboard.system.reaper import Reaper
from elasticboard.system.stderr import warn


def _check(program: str) -> None:
    """Raises, with a shell's exit code, if the program cannot be run."""
    if shutil.which(program):
        return
    if os.path.exists(program):
        hint = f" Try `elasticboard watch -- python {program}`." if program.endswith(".py") else ""
        raise CannotObserve(f"{program} is not a command that can be run.{hint}", 126)
    raise CannotObserve(f"There is no command {program!r}.", 127)


def _step_key() -> str | None:
    """Returns a key that is equal in all tasks of one srun, if it has several."""
    several = int_or(os.environ.get("SLURM_STEP_NUM_TASKS"), 1) > 1
    return launch_key("step", os.environ.get("SLURM_STEP_ID")) if several else None


def _chosen_name() -> str | None:
    """Returns the Slurm job's name if the user chose it.

    A bare srun names the job after its program, which is ours.
    """
    ours = os.environ.get("SLURM_JOB_NAME") in ("elasticboard", os.path.basename(sys.executable))
    return None if ours else scheduled_name()


def watch(words: list[str], options: Options) -> NoReturn:
    """Runs the command with probes in its Python processes, and exits as it did."""
    _check(words[0])
    log, launch = open_log(options.log), read_launch(words, os.environ)
    if os.path.basename(words[0]) == "srun":
        inner = [sys.executable, "-m", "elasticboard", "watch", *options.for_tasks()]
        os.execvpe(
            words[0], srun.with_watch_inside(words, inner), os.environ | options.environment_for_tasks()
        )
    name = options.name or _chosen_name() or launch.name
    recorder = Recorder(log, options.node or node_name(launch_key("watch", log.source, name)))
    recorder.emit(
        NodeStarted(
            name=name,
            host=socket.gethostname(),
            pid=os.getpid(),
            script=launch.script,
            endpoint=launch.endpoint,
            min_nodes=launch.min_nodes,
            max_nodes=launch.max_nodes,
            nproc=launch.nproc,
            max_restarts=launch.max_restarts,
            hang_timeout=options.hang_timeout,
            env=recorded(os.environ),
            mode="watch",
        )
    )
    try:
        watcher = Watcher(recorder, name, [key for key in (launch.key, _step_key()) if key], options)
        reaper, relay = Reaper(watcher.monitor.folder), Relay(watcher.interrupt)
    except OSError as error:  # watching must not harm training
        warn(f"Cannot watch: {error}. The command runs without.")
        os.execvp(words[0], words)
    try:
        pid, returncode = relay.run(words, os.environ | watcher.monitor.environment())
    except CannotObserve as error:
        warn(str(error))
        pid, returncode = 0, error.exit_code
    with harmless(recorder, "end the log"):
        watcher.finish(pid, returncode)
        if watcher.reporter.verdict:
            warn(f"ERROR {watcher.reporter.verdict}")
        elif pid and not watcher.saw_ranks:
            warn(
                "Saw no rank: no Python below the command on this host called init_process_group. "
                "The probe needs PYTHONPATH, so put `watch` inside any container, ssh or mpirun."
            )
        reaper.close()
    exit_like(returncode)

"""Parses what Slurm, other launchers and the script itself write."""

import re
import signal

from elasticboard.events.text import unpack_ranks
from elasticboard.importers.limits import MAX_WORLD
from elasticboard.importers.text.attempts import Exit, Origin, Writer
from elasticboard.importers.text.endings import PROGRESS
from elasticboard.importers.text.messages import Messages
from elasticboard.importers.text.prefixes import Line

MESSAGES = Messages()
MOST_TASKS = 1024  # on one line, which is about one host
SIGNALS = {-number: number.name for number in signal.Signals}
_ACTOR_DIED = "An actor of Ray died"
_ENDS = {
    "Killed": -9,
    "Out Of Memory": -9,
    "Segmentation fault": -11,
    "Aborted": -6,
    "Bus error": -7,
    "Illegal instruction": -4,
    "Floating point exception": -8,
    "Terminated": -15,
}


@MESSAGES.on(
    "srun: ",
    rf"srun: error: (\S{{1,253}}): tasks? (\d{{1,6}}(?:[,-]\d{{1,6}}){{0,63}}): (?:Exited with exit code "
    rf"(\d{{1,3}})|({'|'.join(_ENDS)}))",
)
def _task_ended(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    for task in filter(MAX_WORLD.__gt__, unpack_ranks(found[2])[:MOST_TASKS]):
        writer.current.tasks[task] = Exit(
            origin, int(found[3]) if found[3] else _ENDS[found[4]], 0, task, 0, found[1]
        )
    if found[4] == "Out Of Memory":
        writer.remark("memory_killed", origin, f"Slurm killed task {found[2]} on {found[1]} for its memory")


@MESSAGES.on("oom", r"Detected \d{1,9} oom[-_]kill events?")
def _memory(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    if "memory_killed" not in writer.current.remarks:
        writer.remark("memory_killed", origin, "Slurm counted a kill for memory")


def _ended_with(code: int) -> str:
    """Returns how a worker ended, by the code that Python's subprocess gives."""
    if code < 0:
        return f"was killed by {SIGNALS.get(code, f'signal {-code}')}"
    return f"ended with code {code}"


@MESSAGES.on("exits with return code", r"exits with return code = (-?[1-9]\d{0,9})")
def _deepspeed(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    """Notes a failure. The command in that line is always the last local rank's, so it names nobody."""
    earlier = writer.current.remarks.get("worker_failed")
    if not earlier or "SIG" not in earlier.text:  # the other nodes fail of that in turn
        writer.remark("worker_failed", origin, f"A worker {_ended_with(int(found[1]))}")


@MESSAGES.on(
    ": line ",
    rf": line \d{{1,9}}: +\d{{1,9}} ({'|'.join(_ENDS)})(?: +\(core dumped\))? .{{0,500}}"
    r"(?:python|torchrun|deepspeed|accelerate)",
)
def _shell(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    """Notes a shell's message that a signal has ended the script or its launcher."""
    if found[1] != "Terminated" and "worker_failed" not in writer.current.remarks:
        writer.remark("worker_failed", origin, f"The shell's command {_ended_with(_ENDS[found[1]])}")


@MESSAGES.on(
    "Child process with",
    r"\[rank: (\d{1,6})\] Child process with PID \d{1,9} terminated with code (-?\d{1,3})",
)
def _lightning(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    if "worker_failed" not in writer.current.remarks:
        writer.remark("worker_failed", origin, f"Rank {found[1]} {_ended_with(int(found[2]))}")


def _mpi_task(writer: Writer, task: Exit) -> None:
    if task.rank is not None and task.rank < MAX_WORLD:
        task.first, task.called = True, "MPI rank"
        writer.current.tasks[task.rank] = task


@MESSAGES.on(
    "exited on",
    r"process rank (\d{1,6}) with PID (\d{1,9}) on node (\S{1,253}) exited on(?: signal (\d{1,2})|$)",
)
def _mpirun_signal(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    writer.first_task = Exit(origin, -int(found[4] or 0), int(found[2]), int(found[1]), 0, found[3])
    if found[4]:
        _mpi_task(writer, writer.first_task)


# Open MPI 4 writes `[[21877,1],2]`, and 5 `[prterun-host-21877@1,2]`.
@MESSAGES.on("Process name: ", r"^\s*Process name: (\d{1,6})()$")  # horovodrun
@MESSAGES.on("Process name: [", r"Process name: \[\S{1,300},(\d{1,6})\](?: +Exit code: +(\d{1,3}))?")
def _mpirun_first(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    writer.first_task = Exit(origin, int(found[2] or 0), 0, int(found[1]))
    if found[2]:
        _mpi_task(writer, writer.first_task)


@MESSAGES.on("", r"^\s*(?:Exit code: +(\d{1,3})$|signal (\d{1,2}) \()", follows=True)
def _mpirun_code(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    if (task := writer.first_task) and not task.code:
        task.code = int(found[1]) if found[1] else -int(found[2])
        _mpi_task(writer, task)


@MESSAGES.on("MPI_ABORT was", r"MPI_ABORT was invoked on rank (\d{1,6})")
def _mpi_abort(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    writer.remark("worker_failed", origin, f"MPI rank {found[1]} called MPI_Abort")


@MESSAGES.on("KILLED BY SIGNAL", r"=\s{1,9}KILLED BY SIGNAL: (\d{1,2})()")
@MESSAGES.on("EXIT CODE", r"=\s{1,9}EXIT CODE: ()([1-9]\d{0,2})")
def _hydra(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    """Notes a failure under MPICH or Intel MPI, which list the ranks that they then kill as well."""
    code = -int(found[1]) if found[1] else int(found[2])
    if code != -signal.SIGKILL or "worker_failed" not in writer.current.remarks:
        writer.remark("worker_failed", origin, f"An MPI process {_ended_with(code)}")


@MESSAGES.on("A worker died or", r"A worker died or was killed")
def _ray_worker(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    fields = dict(re.findall(r"Worker (IP address|PID|exit type): (\S{1,60})", line.text))
    who = f"Ray's worker {fields['PID']}" if "PID" in fields else "A worker of Ray"
    where = f" on {fields['IP address']}" if "IP address" in fields else ""
    how = f" ({fields['exit type']})" if "exit type" in fields else ""
    if "worker_died" not in writer.current.remarks:  # its peers die of that in turn
        writer.remark("worker_died", origin, f"{who}{where} died or was killed{how}")


@MESSAGES.on("actor died unexp", r"The actor died unexpectedly")
def _ray_actor(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    if "worker_died" not in writer.current.remarks:
        writer.remark("worker_died", origin, _ACTOR_DIED)


@MESSAGES.on(": ", r"^\s*(pid|ip): ([\w.:]{1,60})$", follows=True)
def _ray_actor_field(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    note = writer.current.remarks.get("worker_died")
    if note and note.text.startswith(_ACTOR_DIED) and f", {found[1]} " not in note.text:
        note.text += f", {found[1]} {found[2]}"


@MESSAGES.on("aving ", r"[Ss]aving (?:\w{1,20} ){0,2}checkpoint", routine=True)
def _saving(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    writer.remark("saving", origin, line.text[found.start() :])


@MESSAGES.on("", PROGRESS.pattern, follows=True, routine=True)
def _trained(writer: Writer, found: re.Match[str], line: Line, origin: Origin) -> None:
    """Counts a line of training progress after an exception, which shows that the script survived it."""
    raised = writer.current.raised.get(line.rank) or next(reversed(writer.current.raised.values()), None)
    if raised and (raised.rank, raised.local_rank) == (line.rank, line.local_rank):
        raised.steps_after += 1
    for known in writer.current.known_lines.values():
        if origin.line > known.latest:
            known.steps_after += 1

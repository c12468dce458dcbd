"""Finds the jobs among some processes, and which process is which rank."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import psutil

from agent_plugin.attach import calls, ptrace
from agent_plugin.attach.processes import Python, is_python
from agent_plugin.monitor import spy
from agent_plugin.monitor.outside import is_alive
from agent_plugin.observer.command import int_or, read_flags, read_launch
from agent_plugin.observer.placement import World, launched_as, ranks_on_node, task_of

_PACKAGES = ("/site-packages/", "/dist-packages/", "/lib/python")


@dataclass(frozen=True)
class LocalJob:
    """The part of one job that runs on this host."""

    launcher: int
    script: str
    name: str
    size: int | None  # the world size, if any process shows it
    ranks: dict[int, Python]
    expected: list[int]  # also those that the launcher has started here and that are gone
    local_count: int
    numbered: bool = True  # False: `ranks` count from 0 on this host, whatever they are in the job
    offset: int = 0  # what has been added to the local ranks of processes that do not tell their own

    @property
    def first(self) -> Python:
        return self.ranks[min(self.ranks)]

    @property
    def placement(self) -> dict[str, str]:
        return self.ranks[max(self.ranks)].placement  # Lightning's first rank was started with none


@dataclass(frozen=True)
class Survey:
    """The result of a search for jobs."""

    jobs: list[LocalJob]
    denied: list[int]  # Python processes that may not be read


def _one_process_per_rank(claims: Iterable[tuple[int, Python]]) -> dict[int, Python]:
    """Returns one process for each rank.

    Wrappers, loaders and helpers inherit a rank too. The one that communicates wins, else the outermost.
    """
    ordered = sorted(
        claims, key=lambda pair: (pair[1].has_process_group, pair[1].has_torch, -len(pair[1].ancestors))
    )
    return dict(sorted(dict(ordered).items()))


def _named(launcher: int, words: list[str]) -> tuple[int, str, str]:
    launch = read_launch(words, {})
    return launcher, launch.script, launch.name


def _launcher_of(rank: Python) -> int:
    """Returns its nearest ancestor that is no wrapper script with the same rank."""
    for pid in rank.ancestors:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).environ().get("RANK") == rank.environment.get("RANK") is not None:
                continue
        return pid
    return rank.pid


def _by_environment(pythons: list[Python], tasks: bool) -> Iterator[LocalJob]:
    """Yields the jobs whose ranks are in environment variables.

    torchrun, Accelerate and DeepSpeed number their workers. `tasks` adds those of srun and mpirun.
    """
    worlds: dict[object, list[tuple[int, Python]]] = defaultdict(list)
    for python in pythons:
        if (task := task_of(python.placement)) and (tasks or launched_as(python.placement)):
            step = [python.environment.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
            world = (World.of(task[1], python.placement), *step)
            worlds[world].append((task[0], python))
    for members in worlds.values():
        ranks = _one_process_per_rank(members)
        expected = set(ranks).union(*(ranks_on_node(python.placement) for python in ranks.values()))
        first = ranks[min(ranks)]
        _, size = task_of(first.placement) or (0, 0)
        yield LocalJob(
            *_named(_launcher_of(first), first.words), size, ranks, sorted(expected), len(expected)
        )


def _own_number(thread: spy.Thread, *names: str) -> int | None:
    """Returns an integer variable by one of these names, from the script's outermost function that has it."""
    own = [at for at in reversed(thread.frames) if not any(part in at.filename for part in _PACKAGES)]
    return next((value for name in names for at in own if (value := at.number(name)) is not None), None)


def _family(parent: Python, members: dict[int, Python], stacks: dict[Python, spy.Thread]) -> LocalJob:
    """Returns the job of a parent and its ranks. `members` are by local rank."""
    count = max((parent in stacks and calls.spawned_count(stacks[parent])) or 0, max(members) + 1)
    threads = {local: stacks[python] for local, python in members.items() if python in stacks}
    inits = {local: call for local, one in threads.items() if (call := calls.init_call(one, {}))}
    placement = members[max(members)].placement
    sizes = [
        *(call.world_size for call in inits.values()),
        int_or(placement.get("WORLD_SIZE"), 0),
        *(_own_number(thread, "world_size") for thread in threads.values()),
    ]
    size = next((size for size in sizes if size and size >= count), None)
    node = placement.get("NODE_RANK") or placement.get("GROUP_RANK")
    in_script = {local: _own_number(thread, "global_rank", "rank") for local, thread in threads.items()}
    first_rank_guesses = [
        {0} if size == count else set(),
        {call.rank - local for local, call in inits.items()},
        {int_or(node, 0) * count} if node else set(),
        # A variable that equals the local rank may be just that.
        {rank - local for local, rank in in_script.items() if rank is not None} - {0},
    ]
    first = next((min(guess) for guess in first_rank_guesses if len(guess) == 1 and min(guess) >= 0), None)
    ranks = {(first or 0) + local: python for local, python in members.items()}
    named = _named(parent.pid, parent.words)
    return LocalJob(*named, size, ranks, sorted(ranks), count, numbered=first is not None, offset=first or 0)


def _communicates(python: Python, thread: spy.Thread) -> bool:
    """Whether the process has a process group or is making one.

    The stack tells where the threads cannot: before a group exists, and in torch 2.9, which names none.
    """
    return python.has_process_group or any(
        frame.filename.endswith(calls.C10D) and frame.function != "<module>" for frame in thread.frames
    )


def _by_family(pythons: list[Python], stacks: dict[Python, spy.Thread]) -> Iterator[LocalJob]:
    """Yields the jobs of mp.spawn, multiprocessing and Lightning, whose first rank starts the others."""
    families: dict[int, list[tuple[int, Python]]] = defaultdict(list)
    by_pid = {python.pid: python for python in pythons}
    communicating = {python for python, thread in stacks.items() if _communicates(python, thread)}
    for python, thread in stacks.items():
        parent = by_pid.get(python.parent)
        local = calls.spawn_index(thread)
        if parent in stacks and local is not None and local == calls.spawn_index(stacks[parent]):
            continue  # forked by a rank
        if local is None and parent and "LOCAL_RANK" in python.environment:
            local = int_or(python.environment["LOCAL_RANK"], 0) or None
        if local is None and parent and python in communicating and parent not in communicating:
            call = calls.init_call(thread, {})
            local = call.rank if call else _own_number(thread, "global_rank", "rank")
        if local is not None and parent:
            families[parent.pid].append((local, python))
    for pid, members in families.items():
        if by_pid[pid] in communicating:
            members.append((0, by_pid[pid]))
        if communicating.intersection(python for _, python in members):
            yield _family(by_pid[pid], _one_process_per_rank(members), stacks)


def _started_by_hand(pythons: list[Python], stacks: dict[Python, spy.Thread]) -> Iterator[LocalJob]:
    """Yields the jobs whose ranks were started one by one, with the rank in an argument.

    Without one, each stands alone.
    """
    jobs: list[LocalJob] = []
    for python in pythons:
        if python not in stacks or not _communicates(python, stacks[python]):
            continue
        thread, flags = stacks[python], read_flags(python.words)
        call = calls.init_call(thread, {})
        rank = call.rank if call else _own_number(thread, "global_rank", "rank")
        if rank is None and flags.get("rank", "").isdecimal():
            rank = int(flags["rank"])
        if call:
            size = call.world_size
        else:
            size = _own_number(thread, "world_size") or int_or(flags.get("world_size"), 0)
        own = LocalJob(
            *_named(python.pid, python.words),
            size or None,
            {rank or 0: python},
            [rank or 0],
            1,
            rank is not None,
        )
        kin = (
            job
            for job in jobs
            if (job.script, job.size, job.first.parent) == (own.script, own.size, python.parent)
        )
        job = next((job for job in kin if job.numbered and rank not in job.ranks), None)
        if own.numbered and job:
            jobs.remove(job)
            ranks = job.ranks | own.ranks
            own = replace(
                job, launcher=python.parent, ranks=ranks, expected=sorted(ranks), local_count=len(ranks)
            )
        jobs.append(own)
    yield from jobs


def _main_thread(python: Python) -> spy.Thread | None:
    with contextlib.suppress(spy.Unreadable):
        return ptrace.dump(python.pid)[0]
    return None


def _apart_from(pythons: list[Python], jobs: list[LocalJob]) -> list[Python]:
    """Returns the processes other than the ranks of these jobs, their launchers and their helpers."""
    ranks = [python for job in jobs for python in job.ranks.values()]
    pids, above = {python.pid for python in ranks}, {pid for python in ranks for pid in python.ancestors}
    return [one for one in pythons if one.pid not in pids | above and pids.isdisjoint(one.ancestors)]


def survey(processes: Iterable[psutil.Process]) -> Survey:
    """Returns the jobs among these processes, and the processes that may not be read."""
    pythons, denied = [], []
    for process in processes:
        if process.pid != os.getpid() and is_python(process) and is_alive(process):
            try:
                pythons.append(Python.of(process))
            except psutil.AccessDenied:
                denied.append(process.pid)
            except psutil.Error:
                continue
    in_groups = {python.pid for python in pythons if python.has_process_group}
    pythons = [
        python for python in pythons if python.has_process_group or in_groups.isdisjoint(python.ancestors)
    ]
    jobs = list(_by_environment(pythons, tasks=False))
    rest = [python for python in _apart_from(pythons, jobs) if python.has_torch]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        stacks = {
            one: thread for one, thread in zip(rest, pool.map(_main_thread, rest), strict=True) if thread
        }
    jobs += _by_family(pythons, stacks)
    jobs += _by_environment(_apart_from(rest, jobs), tasks=True)
    jobs += _started_by_hand(_apart_from(rest, jobs), stacks)
    return Survey(jobs, denied)

"""Runs a script as a rank under a real monitor, with no agent and no rendezvous."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from agent_plugin.monitor import NodeMonitor
from agent_plugin.output.client import Streams
from elasticboard import events as ev
from elasticboard.log import Recorder, open_log
from elasticboard.reading.feed import Feed


@dataclass
class Plain:
    """Ranks of one script in `folder`, with no probe."""

    folder: Path
    ranks: int = 1

    def environment(self, rank):
        return {}

    def start(self, *words, rank=0, env=None):
        own = {"RANK": str(rank), "WORLD_SIZE": str(self.ranks), "OMP_NUM_THREADS": "1"}
        own |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
        with (
            open(self.folder / f"stdout{rank}", "w") as out,
            open(self.folder / f"stderr{rank}", "w") as err,
            self.streams(rank, out.fileno(), err.fileno()) as streams,
        ):
            environment = os.environ | own | self.environment(rank) | streams.env | (env or {})
            return subprocess.Popen(
                words, cwd=self.folder, env=environment, stdout=streams.stdout, stderr=streams.stderr
            )

    def streams(self, rank, stdout, stderr):
        return contextlib.nullcontext(Streams(stdout, stderr, {}))

    def finish(self, process, rank=0):
        try:
            return process.wait(120)
        finally:
            process.kill()

    def run(self, script, *args, **options):
        return self.finish(self.start(sys.executable, script, *args, **options))


class Watched(Plain):
    """The same with a probe. `job` is what the monitor has logged."""

    def __init__(self, folder, ranks=1):
        super().__init__(folder, ranks)
        self._log = open_log(folder.with_name(folder.name + "-log"))
        self._recorder = Recorder(self._log, "node")
        self._recorder.attach("job")
        self._recorder.emit(ev.NodeStarted("job", "host", os.getpid()))
        self.monitor = NodeMonitor(self._recorder)
        self.begin_round()

    def begin_round(self):
        self._recorder.round += 1
        self._recorder.emit(ev.RoundStarted(0, 1, self.ranks, tuple(range(self.ranks))))
        self._environments = self.monitor.expect(self._recorder.round, list(range(self.ranks)))

    def end_round(self, reason, action):
        self._recorder.emit(ev.RoundEnded(reason, action))
        if action != "restart":
            self._recorder.emit(ev.JobEnded("succeeded" if action == "succeed" else "failed"))

    def environment(self, rank):
        return self.monitor.environment() | self._environments[rank]

    def streams(self, rank, stdout, stderr):
        """They pass through a relay once `monitor.keep_output` has started one."""
        return self.monitor.output.streams(self.monitor.workers[rank].token, stdout, stderr)

    def start(self, *words, rank=0, env=None):
        process = super().start(*words, rank=rank, env=env)
        self.monitor.started(rank, process.pid, ())
        self._recorder.emit(ev.WorkerStarted(rank, rank, process.pid, "host"))
        return process

    def finish(self, process, rank=0):
        code = super().finish(process)
        self.monitor.exited(rank, code, stopped=False, deadline=60)
        return code

    @property
    def moment(self):
        self._recorder.flush(60)
        return Feed(self._log, "job", "all").refresh()

    @property
    def job(self):
        return self.moment.job

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.monitor.close()
        self._recorder.close()
        shutil.rmtree(self.monitor.folder, ignore_errors=True)

import contextlib
import shutil
import subprocess
import sys
import tempfile
import textwrap

import pytest

from agent_plugin.output.client import OutputRelay
from elasticboard.log import Recorder, open_log
from elasticboard.reading.output import OutputCursor
from elasticboard.state import Job


class Node:
    """A real relay with plain Pythons as its workers, and no agent."""

    def __init__(self, folder):
        self.job = folder / "log" / "job"
        self.job.mkdir(parents=True)
        self._log = open_log(folder / "log")
        self._recorder = Recorder(self._log, "node")
        self._recorder.attach("job")
        self._scratch = tempfile.mkdtemp()
        self.relay = OutputRelay(self._recorder)
        self.relay.start(self._scratch)
        self._workers = []

    def start(self, source, stdout, stderr, stdin=subprocess.DEVNULL, rank=0, relayed=True):
        command = [sys.executable, "-I", "-S", "-u", "-c", "import os, sys\n" + textwrap.dedent(source)]
        with contextlib.ExitStack() as stack:
            if relayed:
                self.relay.store(f"1-{rank}", 1, rank, [0, 1], 2)
                streams = stack.enter_context(self.relay.streams(f"1-{rank}", stdout, stderr))
                stdout, stderr = streams.stdout, streams.stderr
            worker = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
        self._workers.append(worker)
        return worker

    def lines(self, rank=0):
        self.relay.catch_up(store_patience=60)
        return list(OutputCursor(self._log.output("job"), rank, 1, None).read(Job("job")))

    def texts(self, rank=0):
        return [line.text for line in self.lines(rank)]

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.wait()
        self.relay.close()
        self._recorder.close()
        shutil.rmtree(self._scratch)


@pytest.fixture
def node(tmp_path):
    with contextlib.closing(Node(tmp_path)) as node:
        yield node


@pytest.fixture
def null():
    with open("/dev/null", "wb") as file:
        yield file.fileno()

"""A rank that crashes before a busy monitor has read its first message still gets its line."""

import sys
import threading

import pytest

from agent_plugin.monitor import NodeMonitor
from elasticboard import events as ev
from tests.probe.watched import Watched


@pytest.mark.parametrize("read", ["before the exit is seen", "after the exit is seen"])
def test_an_early_crash_behind_a_shell_script_has_its_line(tmp_path, monkeypatch, read):
    may_read, find = threading.Event(), NodeMonitor._find

    def find_late(monitor, hello):
        may_read.wait(60)
        return find(monitor, hello)

    monkeypatch.setattr(NodeMonitor, "_find", find_late)
    (tmp_path / "train.py").write_text("import os\n\nos.abort()\n")
    with Watched(tmp_path) as node:
        [worker] = node.monitor.workers
        wait = worker.hung_up.wait

        def catch_up(_timeout=None):
            may_read.set()
            return wait(60)

        monkeypatch.setattr(worker.hung_up, "wait", catch_up)
        shell = node.start("sh", "-c", f"ulimit -c 0; {sys.executable} train.py; exit $?")
        shell.wait(60)
        if read == "before the exit is seen":
            assert catch_up()
        assert node.finish(shell) == 134
        may_read.set()
        [exited] = node.job.all(ev.WorkerExited)
    assert [frame.source for frame in exited.frames] == ["os.abort()"]
    assert worker.process is None  # so the shell gets no signal in its place

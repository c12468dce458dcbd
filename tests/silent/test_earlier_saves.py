"""Finding a resubmitted job's checkpoint among the saves of the log's earlier jobs."""

import os
import threading

import pytest

from agent_plugin.monitor.silent.earlier_saves import EarlierSaves
from elasticboard import events as ev
from elasticboard.log import Recorder, open_log

LEVEL = ev.LossLevel(20, 2.0, 2.1, 0.02)


def started(log, job, script):
    recorder = Recorder(log, "node")
    recorder.attach(job)
    recorder.round = 1
    recorder.emit(ev.NodeStarted(job, "host", 1, script), ev.RoundStarted(0, 1, 1, (0,)))
    return recorder


@pytest.mark.parametrize(
    ("script", "rewritten_after", "is_found"),
    [("train.py", 0, True), ("tune.py", 0, False), ("train.py", 3_600, False)],
)
def test_a_save_is_found_if_the_script_and_the_file_are_the_same(tmp_path, script, rewritten_after, is_found):
    log, file, link = open_log(tmp_path / "log"), tmp_path / "step-50.pt", tmp_path / "latest.pt"
    file.touch()
    link.symlink_to(file)
    os.utime(file, (0, file.stat().st_mtime + rewritten_after))
    monday = started(log, "monday", "train.py")
    monday.emit(
        ev.CheckpointBegan(0, 1, "save", "torch.save", str(file), step=50, loss=LEVEL),
        ev.CheckpointEnded(0, 1, "save", str(file), "ok"),
    )
    monday.close(60)
    tuesday = started(log, "tuesday", script)
    EarlierSaves(tuesday).note(ev.CheckpointEnded(0, 1, "load", str(link), "ok", content="state", round=1))
    for thread in threading.enumerate():
        if thread.name == "elasticboard-earlier-saves":
            thread.join(60)
    tuesday.close(60)
    found = [item for item in tuesday.recent() if isinstance(item, ev.EarlierSave)]
    assert [(item.path, item.job, item.step, item.loss) for item in found] == (
        [(str(link), "monday", 50, LEVEL)] if is_found else []
    )
    assert tuesday.dropped == 0

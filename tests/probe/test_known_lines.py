"""Which line of a live worker's output is taken to explain its failure or its stall."""

import os
import socket

import pytest

from agent_plugin.monitor import known_lines
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.worker import Worker
from agent_plugin.supervision.failures import failure_by_exit
from elasticboard.events import OutputLine, WorkerExited

HOST = socket.gethostname()
RETRIES = "[0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.7<4100> with status=12"
ECC = "what():  CUDA error: uncorrectable ECC error encountered"
ASSERTION = "block: [0,0,0], thread: [4,0,0] Assertion `t >= 0 && t < n_classes` failed."
STEPS = "".join(f"step {step} loss 0.5\n" for step in range(10))


def sharing(path, text):
    """Rank 1, with pid 77, whose stdout is a file that the other ranks have too."""
    path.write_text(f"{text}\n")
    return Worker("1-1", 1, 1, Pace(0.0), pid=77, stdout_file=(str(path), 0))


@pytest.mark.parametrize(
    ("text", "is_own"),
    [
        (f"{HOST}:77:80 {RETRIES}", True),
        (f"{HOST}:78:80 {RETRIES}", None),
        (f"other-{HOST}:77:80 {RETRIES}", None),
        (f"[rank1]: {ASSERTION}\n" + "a frame\n" * 300, True),
        (f"[rank0]: {ASSERTION}", None),
        (ASSERTION, False),
        (f"terminate called\n  {ECC}", False),
        (f"terminate called\n  what():  [PG ID 0 PG GUID 0 Rank 3] {ECC[9:]}", None),
        (f"[rank1]: {ECC}\n{STEPS}", None),
        ("[rank1]: WARNING: Stale file handle, retrying", None),
        (f"[elasticboard] ERROR The GPU has failed\n        Rank 1's output: {ASSERTION}", None),
    ],
)
def test_a_line_of_a_shared_file_is_the_workers_only_if_it_says_so(tmp_path, text, is_own):
    found = known_lines.latest(sharing(tmp_path / "out", text), 0.0)
    assert (found and found.is_own) == is_own


def test_every_line_of_its_own_file_is_the_workers(tmp_path):
    worker = sharing(tmp_path / "out", ASSERTION)
    worker.outputs = (str(tmp_path / "out"),)
    assert known_lines.latest(worker, 0.0) == OutputLine(ASSERTION)


def test_a_line_from_long_before_the_last_progress_explains_nothing(tmp_path):
    worker = sharing(tmp_path / "out", f"[rank1]: {ASSERTION}")
    os.utime(tmp_path / "out", (1, 1))
    assert known_lines.latest(worker, 0.0) is None


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"known_line": OutputLine(ECC)}, "hardware"),
        ({"known_line": OutputLine(ECC, is_own=False)}, "other"),
        ({"output": "If you see that the GPU is lost, call us"}, "other"),
    ],
)
def test_only_a_workers_own_line_counts_against_its_node(fields, kind):
    assert failure_by_exit(WorkerExited(1, 77, signal="SIGABRT", **fields), "", False).kind == kind

"""A few of the stand-in's cases on real agents. tests/scenarios replays the recordings of all."""

import subprocess
import sys

import pytest

from benchmarks import cases, truth
from elasticboard import events as ev

CASES = truth.load(truth.NCCL)
# Each needs a way of taking evidence that a recording cannot check.
LIVE = (
    "nccl_one_holds_gil",  # the last counters of a rank that no longer answers
    "nccl_hung_gpu_two_ranks",  # --gpu-timing, and the start times that it gives
    "nccl_cuda_error_captured",  # an abort from a native thread, and its reason on stderr
    "nccl_healthy_long_capture",  # no dump during a capture
)
DUMP_IN_A_CAPTURE = """
import standin, torch
graph = standin.Graph()
for with_entries in (False, True):
    graph.capture_begin()
    torch._C._distributed_c10d._dump_nccl_trace(with_entries, True, False)
    graph.capture_end()
    print("captured")
"""


@pytest.mark.parametrize("name", LIVE)
def test_the_verdict_is_right(name, tmp_path, no_leaks):
    result = cases.run(CASES[name], truth.NCCL.parent, tmp_path / "log")
    assert result.complaint == "", cases.report(CASES[name], result, show=True)
    snapshots = [record for record in result.records if isinstance(record, ev.Snapshot)]
    inside = [frame for item in snapshots for frame in item.frames if "standin" in frame.file]
    assert [frame for frame in inside if frame.function != "<module>"] == []  # a slow import may be seen


def test_a_dump_with_entries_breaks_the_standins_capture(no_leaks):
    """Without this, the healthy capture above would prove nothing."""
    command = [sys.executable, "-c", DUMP_IN_A_CAPTURE]
    ended = subprocess.run(command, cwd=truth.NCCL.parent, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "captured\n")
    assert "previous error during capture" in ended.stderr

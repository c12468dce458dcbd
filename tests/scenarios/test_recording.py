"""The tools behind the recordings: what they remove, and that a replay's judge can say no."""

import os
import socket
import sys

import pytest

from benchmarks import replay
from benchmarks.answers import HEALTHY, Answer
from benchmarks.neutral import Machine, traces
from elasticboard import events as ev
from tests.stories import Story

LAPTOP = Machine(
    {"/root": "/user", "/tmp": "/scratch", "/tmp/eb": "/project", "/tmp/eb/.venv": "/opt/env"}, "vm", "root"
)
DEADLOCK = Answer("hang", "collective_mismatch", (1,))


@pytest.mark.parametrize(
    ("text", "neutral"),
    [
        ('File "/tmp/eb/.venv/lib/torch/a.py"', 'File "/opt/env/lib/torch/a.py"'),
        ("/tmp/eb/train.py wrote /tmp/ebony/tmp/a.pt", "/project/train.py wrote /scratch/ebony/tmp/a.pt"),
        ("/tmp/torchinductor_root/a.py", "/scratch/torchinductor_user/a.py"),
        ("root@vm: vm_12_ab is the root cause on nvme", "user@host: host_12_ab is the root cause on nvme"),
    ],
)
def test_names_are_replaced_and_words_that_resemble_them_stay(text, neutral):
    assert LAPTOP.neutral_text(text) == neutral


def test_this_machine_leaves_no_trace_at_any_depth_of_a_record(tmp_path):
    files = (__file__, os.__file__, pytest.__file__, sys.executable, str(tmp_path))
    error = ev.Error("OSError", "\n".join(files), tuple(ev.Frame(file, 1, "main") for file in files))
    records = [ev.WorkerStarted(0, 0, 1, socket.gethostname()), ev.WorkerRaised(0, error)]
    started, raised = neutral = [Machine.here().neutral(record) for record in records]
    assert list(traces(replay.as_text(neutral))) == []
    assert started == ev.WorkerStarted(0, 0, 1, "host")
    assert [frame.file for frame in raised.error.frames] == raised.error.message.splitlines()
    assert raised.error.frames[0].file == "/project/tests/scenarios/test_recording.py"


@pytest.mark.parametrize(
    "trace", ["/work/a.py", "/tmp/a", "/root/a", "/home/ada", "nv/.pyenv/a.py", "/x/torchinductor_ada/a.py"]
)
def test_a_trace_of_any_machine_is_found(trace):
    record = ev.WorkerExited(0, 1, output=f"first line\n{trace}\n")
    assert len(list(traces(replay.as_text([record])))) == 1


def test_a_real_host_name_is_a_trace():
    assert list(traces(replay.as_text([ev.WorkerStarted(0, 0, 1, "gpu-7")]))) == ["gpu-7"]


def deadlock(story, culprit):
    for rank in story.ranks:
        op, at = ("barrier", 26) if rank == culprit else ("all_reduce", 21)
        story.blocked([rank], op, 53, at=at)
    return story


def test_a_recording_gives_back_its_records(tmp_path):
    records = deadlock(Story(3), culprit=1).records
    replay.save(tmp_path / "job.jsonl.xz", replay.in_order([*reversed(records), *records]))
    assert replay.load(tmp_path / "job.jsonl.xz") == records


def test_a_hang_is_judged_by_its_first_verdict():
    story = deadlock(Story(3), culprit=1)
    assert replay.complaint(DEADLOCK, story.records) == ""
    corrected = deadlock(deadlock(Story(3), culprit=2).later(1), culprit=1)
    assert DEADLOCK.complaint(corrected.verdict) == ""
    assert replay.complaint(DEADLOCK, corrected.records) == "collective_mismatch naming [2]"


def test_a_logged_finding_without_evidence_is_no_verdict():
    finding = ev.Finding(kind="straggler", severity="warning", culprits=[1], summary="Slow.", round=1)
    story = Story(3).add(0, ev.FindingRaised(finding)).add(0, ev.JobEnded("succeeded"))
    answer = Answer("silent", "straggler", (1,))
    assert answer.complaint(story.verdict) == ""
    assert replay.complaint(answer, story.records) == "no finding"


def test_an_error_that_passes_still_counts_against_a_healthy_job():
    story = deadlock(Story(3), culprit=1).later(1).pulse(range(3), step=99, issued=999, completed=999)
    assert story.ends("finished", "succeed").is_quiet
    assert replay.complaint(HEALTHY, story.records).startswith("error: Deadlock")

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.reading.feed import Feed
from tests.core.test_log import a_story, write

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def hung_job(monkeypatch):
    story = a_story()
    write("elasticboard-logs", story.records)
    monkeypatch.setattr(time, "time", lambda: story.now)


def test_diagnose_prints_the_contract_and_exits_1(hung_job, capsys):
    assert main(["diagnose", "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    deadlock, ignored_checkpoint, crash = answer.pop("findings")
    assert ignored_checkpoint["kind"] == "checkpoint_ignored"
    assert answer == {"job": "job", "state": "hung", "round": 2, "world_size": 3}
    assert deadlock.keys() >= {"summary", "evidence", "advice"}
    assert [deadlock[key] for key in ("kind", "severity", "active", "culprits", "waiting")] == [
        "collective_mismatch",
        "error",
        True,
        [1],
        [0, 2],
    ]
    assert (
        deadlock["locations"][0].items()
        >= {"ranks": [1], "file": "/home/me/train.py", "line": 20, "function": "main"}.items()
    )
    assert (crash["culprits"], crash["active"]) == ([1], False)


def test_status_jobs_and_events(hung_job, capsys):
    assert main(["status"]) == 0
    assert "job: hung, rendezvous version 2, world size 3" in capsys.readouterr().out
    main(["status", "--json"])
    assert [rank["pid"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == [2000, 2001, 2002]
    main(["jobs", "--json"])
    assert [job["state"] for job in json.loads(capsys.readouterr().out)] == ["hung"]
    main(["events", "--json"])
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [event["rank"] for event in events if event["kind"] == "worker_started"] == [0, 1, 2] * 2


def test_stacks_of_a_job_that_is_gone_are_the_last_ones(capsys):
    write("elasticboard-logs", a_story().records)
    assert main(["stacks", "--json"]) == 0
    printed = capsys.readouterr()
    assert [group["ranks"] for group in json.loads(printed.out)["stacks"]] == [[0, 1, 2]]
    assert "last stacks" in printed.err


def test_what_cannot_be_read_exits_2_with_one_line(capsys):
    assert main(["diagnose", "nowhere"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["launch", "missing.py"], "no script"),
        (["launch", "--nodes", "5", "--max-nodes", "2", __file__], "above max_nodes"),
        (["launch", "--nodes", "0", __file__], "at least 1"),
        (["demo", "nonsense"], "no scenario 'nonsense'"),
    ],
)
def test_a_bad_launch_is_refused_and_leaves_nothing(argv, message, tmp_path):
    done = subprocess.run([sys.executable, "-m", "elasticboard", *argv], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_reading_imports_nothing_heavy():
    write("elasticboard-logs", a_story().records)
    script = (
        "import sys, elasticboard.cli as c; [c.main([n]) for n in ('status', 'jobs', 'events', "
        "'diagnose')]; print(*sys.modules)"
    )
    loaded = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        .stdout.splitlines()[-1]
        .split()
    )
    assert "elasticboard.reading.feed" in loaded
    assert not {"torch", "panel", "bokeh", "pandas", "numpy", "elasticboard.importers"} & set(loaded)


def test_a_log_of_format_1_opens_whole():
    moment = Feed.open(SAMPLES / "format-1").refresh()
    written = sum(path.read_bytes().count(b"\n") for path in SAMPLES.glob("format-1/*/*.events.jsonl"))
    assert (len(moment.job.events), moment.job.damaged) == (written, 0)
    assert [(item.kind, item.culprits) for item in moment.findings if item.severity == "error"] == [
        ("collective_mismatch", [1]),
        ("node_lost", [0]),
        ("worker_exception", [1]),
    ]


def test_a_log_of_format_1_with_shared_snapshots_opens_whole():
    moment = Feed.open(SAMPLES / "format-1-shared").refresh()
    snapshots = moment.job.all(ev.Snapshot)
    assert [(item.rank, item.init.rank, item.where.line) for item in snapshots] == [
        (0, 0, 22),
        (1, 1, 27),
        (2, 2, 22),
    ] * 3
    assert (moment.job.damaged, moment.findings[0].culprits) == (0, [1])

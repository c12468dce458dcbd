"""What a SlurmCluster would submit, and how it reads the queue. No Slurm runs here."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard.cli import main
from elasticboard.launcher.slurm.commands import Slurm, parse_queue
from elasticboard.launcher.slurm.options import seconds_of
from elasticboard.launcher.slurm.scheduler import status_of

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = {"nodes": 4, "gpus_per_node": 8, "partition": "gpu", "time": "12:00:00"}


def as_documented(script):
    """The script with a fixed id, folder and Python in place of this run's."""
    script = re.sub(r"train-\d{8}-\d{6}-\w{4}", "train-20260105-101500-3f2a", script)
    script = re.sub(r"(?m)^.* run \\$", r"/shared/venv/bin/python -P -m elasticboard run \\", script)
    return script.replace(os.getcwd(), "/shared/project")


def test_the_recipes_are_what_job_script_gives(capsys):
    node = eb.SlurmCluster("train.py", **EXAMPLE, start=False).job_script()
    assert as_documented(node) == (DOCS / "recipes/node.sbatch").read_text()
    whole = eb.SlurmCluster("train.py", directives=["--exclusive"], program="elasticboard", start=False)
    assert whole.job_script(standalone=True) == (DOCS / "recipes/train.sbatch").read_text()
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in EXAMPLE.items())
    assert main(["launch", "--on=slurm", "--dry-run", *flags, "train.py"]) == 0
    assert as_documented(capsys.readouterr().out) == as_documented(node)
    assert os.listdir() == []


def test_secrets_stay_out_of_the_script():
    secrets = {"env": {"HF_TOKEN": "hush"}, "alert": "https://127.0.0.1/hush"}
    assert "hush" not in eb.SlurmCluster("train.py", **secrets, start=False).job_script()


def test_a_standalone_script_passes_names_and_arguments_on_as_text():
    awkward = "it's $(touch pwned) {0}\n"
    cluster = eb.SlurmCluster(f"{awkward}.py", args=[awkward], on_hang="restart", start=False)
    shell = "srun() { printf '%s\\0' \"$@\"; }\n" + cluster.job_script(standalone=True)
    words = subprocess.run(["bash"], input=shell, capture_output=True, text=True).stdout.split("\0")
    assert words[-3:-1] == [f"{awkward}.py", awkward]
    assert {"--no-kill", "--on-hang=restart"} <= set(words)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"time": "12h"}, "one of Slurm's limits"),
        ({"partition": "gpu\nrm -r ."}, "one line of text"),
        ({"directives": ["--mem=1G\nrm -r ."]}, "one flag of sbatch"),
        ({"directives": ["mem=1G"]}, "one flag of sbatch"),
        ({"directives": ["-N 4"]}, "cannot have -N"),
        ({"gpus_per_node": "8"}, "whole number"),
        ({"supervisor": "login"}, "one of auto, here, job"),
    ],
)
def test_bad_options_are_refused_by_name(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        eb.SlurmCluster("train.py", **options)


def test_a_flag_of_slurm_is_refused_elsewhere(capsys):
    assert main(["launch", "--partition=gpu", "train.py"]) == 2
    assert "--partition needs --on slurm" in capsys.readouterr().err


def test_a_missing_script_leaves_no_job():
    with pytest.raises(eb.LaunchError, match="There is no script"):
        eb.SlurmCluster("train.py")
    assert os.listdir("elasticboard-logs") == []


def test_time_limits_are_read_as_slurm_reads_them():
    limits = {"90": 5400, "1:30": 90, "1:00:30": 3630, "2-0": 172_800, "1-1:01": 90_060, "UNLIMITED": None}
    assert {text: seconds_of(text) for text in limits} == limits
    assert "--signal=B:USR1@30\n" in eb.SlurmCluster("train.py", time=2, start=False).job_script()


def test_an_allocation_around_the_notebook_is_not_passed_on_to_the_nodes(monkeypatch):
    dropped = [
        "SLURM_MEM_PER_CPU",
        "CUDA_VISIBLE_DEVICES",
        "SBATCH_PARTITION",
        "SQUEUE_STATES",
        "ELASTICBOARD_ALERT",
    ]
    kept = ["SLURM_CONF", "SBATCH_ACCOUNT", "NCCL_DEBUG"]
    job = eb.SlurmCluster("train.py", partition="gpu", start=False)._cluster.job
    for name in dropped + kept:
        monkeypatch.setenv(name, "x")
    assert [name for name in dropped + kept if name in Slurm(job).env] == kept


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("PENDING||0|N/A|job.n|None", ("queued", "exited", "")),
        (
            "PENDING||0|N/A|job.n|ReqNodeNotAvail, Reserved | x",
            ("queued", "exited", "ReqNodeNotAvail, Reserved | x"),
        ),
        ("CONFIGURING|gpu-1|0|N/A|job.n|None", ("queued", "exited", "CONFIGURING")),
        ("COMPLETING|gpu-1|0|N/A|job.n|None", ("running", "exited", "")),
        ("TIMEOUT|gpu-1|15|N/A|job.n|TimeLimit", ("ended", "time_limit", "TIMEOUT")),
        ("PREEMPTED|gpu-1|0|N/A|job.n|None", ("ended", "preempted", "PREEMPTED")),
        (f"FAILED|gpu-1|{76 << 8}|2026-01-05T10:15:00|job.n|NonZeroExitCode", ("ended", "preempted", "")),
        ("OUT_OF_MEMORY|gpu-1|253|N/A|job.n|OutOfMemory", ("ended", "out_of_memory", "OUT_OF_MEMORY")),
        (f"FAILED|gpu-1|{137 << 8}|N/A|job.n|NonZeroExitCode", ("ended", "killed", "signal 9")),
        ("FAILED|gpu-1|53|N/A|job.n|JobLaunchFailure", ("ended", "cannot_start", "JobLaunchFailure")),
        ("CANCELLED|gpu-1|0|N/A|job.n|None", ("ended", "cancelled", "CANCELLED")),
    ],
)
def test_a_line_of_the_queue_tells_why_a_node_waits_or_has_ended(line, expected):
    others = "8|RUNNING|gpu-2|0|N/A|job2.n|None|\n9_[1-4]|PENDING||0|N/A|a name\nof two lines|None|\n"
    [status] = map(status_of, parse_queue(f"{others}7|{line}|\n", "job."))
    assert (status.node, status.id, (status.phase, status.cause, status.reason)) == ("n", "7", expected)

"""Real DDP and FSDP loops under a real probe and monitor: the cases of benchmarks/silent_cases, in haste."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent_plugin.monitor.silent import fingerprints
from benchmarks import truth
from benchmarks.answers import verdict
from elasticboard import events as ev
from elasticboard.state.fingerprints import POSITIONS_KEPT
from tests.probe.watched import Watched

FOLDER = Path(truth.__file__).with_name("silent_cases")
CASES = truth.load(FOLDER / "truth.json")
# Each of these takes evidence in a way that no other does.
CHOSEN = os.environ.get("SILENT_CASES", "").split() or (
    "nan_gradient",
    "bypass_with_logging",
    "reduces_by_hand",
    "one_seed_samples",
    "same_batches_fsdp",
    "same_batches_fsdp1",
    "zeroes_late",
    "zeroes_in_place",
    "temperature_beside_ddp",
    "wrong_keys",
    "healthy_overflows",
    "healthy_local_sgd",
    "healthy_post_local_sgd",
    "healthy_zero",
    "healthy_join",
    "healthy_tensor_parallel_alone",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("server")) as watched:
        own = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name("forking_server.py")],
            env=os.environ | own | watched.monitor.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            yield watched, process


def run(case, folder, watched, process):
    """Runs a case as a new round, and returns that round's findings at its end."""
    watched.ranks = case.nproc
    watched.begin_round()
    ranks = range(case.nproc)
    job = {
        "folder": str(folder),
        "argv": [
            str(FOLDER / case.file),
            "--steps=80",
            *case.args,
            "--pause=0",
            f"--store=file://{folder}/store",
        ],
        "environments": [
            watched.environment(rank) | {"RANK": str(rank), "WORLD_SIZE": str(case.nproc)} for rank in ranks
        ],
    }
    print(json.dumps(job), file=process.stdin, flush=True)
    for rank, pid in enumerate(json.loads(process.stdout.readline())):
        watched.monitor.started(rank, pid, ())
    assert json.loads(process.stdout.readline()) == [0] * case.nproc
    for worker in watched.monitor.workers:
        assert worker.hung_up.wait(60)
    for rank in ranks:
        watched.monitor.exited(rank, 0, stopped=False, deadline=60)
    moment = watched.moment
    assert moment.job.dropped == 0
    assert moment.job.round.fingerprints
    return [finding for finding in moment.findings if finding.round == moment.job.round_number]


@pytest.mark.parametrize("name", CHOSEN)
def test_the_verdict_is_right(server, name, tmp_path, monkeypatch):
    # The whole job may pass between two pulses.
    monkeypatch.setattr(fingerprints, "KEPT", POSITIONS_KEPT)
    monkeypatch.setattr(fingerprints, "IN_A_PULSE", POSITIONS_KEPT)
    # Each case is a round of one job, so one that does not resume is rightly told so.
    findings = [
        item for item in run(CASES[name], tmp_path, *server) if item.kind != ev.Kind.CHECKPOINT_IGNORED
    ]
    print(*findings, sep="\n")
    seen = truth.Observed(verdict(findings), None, findings, findings, succeeded=True)
    assert CASES[name].complaint(seen) == ""
    assert len(findings) <= 1
    assert ev.Kind.RULE_FAILED not in [finding.kind for finding in findings]

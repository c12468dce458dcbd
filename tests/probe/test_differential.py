"""Each script of the corpus has the same exit code, output and files with and without probe and relay."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard import events as ev
from tests.probe.watched import Plain, Watched

CORPUS = sorted(Path(__file__).with_name("corpus").glob("*.py"))
AT_ONCE = 8  # the scripts mostly sleep


def outcome(runner, script):
    """The exit code and every file, stdout and stderr among them."""
    shutil.copy(script, runner.folder)
    code = runner.run(script.name)
    files = {}
    for path in sorted(runner.folder.rglob("*")):
        text = path.read_bytes().replace(bytes(runner.folder), b"FOLDER").decode(errors="backslashreplace")
        files[path.name] = re.sub(r"0x[0-9a-f]+", "ADDRESS", text)
    return code, files


def run_plain(folder, script):
    folder.mkdir(parents=True)
    return outcome(Plain(folder), script)


def run_watched(folder, script):
    folder.mkdir(parents=True)
    with Watched(folder) as watched:
        watched.monitor.keep_output(True)
        return outcome(watched, script), watched.job


@pytest.fixture(scope="module")
def corpus_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@pytest.fixture(scope="module")
def runs(corpus_folder):
    root = corpus_folder
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            script.stem: (
                pool.submit(run_plain, root / script.stem / "plain", script),
                pool.submit(run_watched, root / script.stem / "watched", script),
            )
            for script in reversed(CORPUS)  # those that import torch first
        }


@pytest.mark.parametrize("name", [script.stem for script in CORPUS])
def test_the_probe_changes_nothing(runs, name):
    plain, (watched, job) = (run.result() for run in runs[name])
    assert watched == plain
    [exited] = job.all(ev.WorkerExited)
    assert job.all(ev.Snapshot) or exited.frames, "the probe was not there"
    assert job.dropped == 0


def test_a_caught_exit_is_no_failure(runs):
    _, job = runs["caught_exit"][1].result()
    assert (job.round.raised, job.round.exits[0].frames) == ({}, ())


def test_what_is_measured_is_what_the_script_has_written(runs, corpus_folder):
    (_, files), job = runs["with_torch"][1].result()
    frame = eb.open(corpus_folder / "with_torch/watched-log").metrics().query("step <= 3")
    loss, norm, output = (list(frame[frame.name == name].value) for name in ("loss", "grad_norm", "output"))
    assert [f"{a},{b}" for a, b in zip(loss, norm, strict=True)] == files["measured.csv"].split()
    assert output[::2] == loss[::2]  # from inside a compiled function
    assert [(event.name, event.step) for event in job.all(ev.NonFiniteValue)] == [
        ("loss", 2),
        ("grad_norm", 2),
    ]


def test_fingerprints_were_taken_meanwhile(runs):
    _, job = runs["with_torch"][1].result()
    assert any(model.team and model.forward for model in job.all(ev.ModelSeen))


def test_a_probe_whose_descriptors_were_closed_calls_again(runs):
    _, job = runs["closed_descriptors"][1].result()
    assert job.round.snapshots[0].reason == "exit"


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("file_left_open_at_exit", "sys.exit(3)"),
        ("exec_and_hard_exit", "os._exit(5)"),
        ("segfault_to_stderr", "ctypes.string_at(0)"),
    ],
)
def test_the_line_of_an_exit_is_known(runs, name, source):
    _, job = runs[name][1].result()
    assert ev.user_frame(job.round.exits[0].frames).source == source

"""torchrun and `elasticboard run`, side by side with the same flags."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from benchmarks.nodes import ELASTICBOARD, TORCHRUN
from elasticboard.log import open_log
from tests.waiting import wait_for

REPORT = """
    import json, os, sys
    names = ("RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE"
             " MASTER_ADDR TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_USE_AGENT_STORE")
    seen = {name: os.environ[name] for name in names.split()}
    seen |= {"argv": sys.argv, "name": __name__, "file": os.path.abspath(__file__), "path": sys.path[:2]}
    sys.stdout.write("SEEN " + json.dumps(seen) + "\\n")
    sys.stderr.write("SEEN on stderr\\n")
"""


def both(site, *args, env=None, stdin=subprocess.DEVNULL):
    """Each has {} in its flags and variables replaced by its name."""
    return [
        site.start(
            *(arg.replace("{}", name) for arg in args),
            launcher=launcher,
            env={key: value.replace("{}", name) for key, value in (env or {}).items()},
            stdin=stdin,
        )
        for name, launcher in (("theirs", TORCHRUN), ("ours", ELASTICBOARD))
    ]


def seen(node):
    return sorted(line for line in node.output.splitlines() if "SEEN" in line)


@pytest.mark.parametrize(
    ("args", "env", "lines"),
    [
        (["-m", "report", "x"], {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "5", "PET_TEE": "1"}, 4),
        (["--no-python", "--nproc-per-node=2", "sh", "-c", 'echo SEEN $RANK "$0"', "word"], {}, 2),
        (["--run-path", "report.py"], {}, 2),
    ],
    ids=["module and PET variables", "no python", "run path"],
)
def test_workers_see_the_same(site, args, env, lines):
    site.script(REPORT, "report.py")
    theirs, ours = both(site, *args, env=env)
    assert site.exit_codes() == [0, 0]
    assert (seen(ours), len(seen(ours))) == (seen(theirs), lines)
    assert sum("SEEN" in line.text for line in site.stored()) == lines


def test_standalone_workers_see_the_same_and_redirects_and_tee_write_the_same_files(site):
    flags = "--standalone", "--nproc_per_node=2", "--role=trainer"
    outputs = "--log-dir={}", "--redirects=0:3", "--tee=1:2"
    nodes = both(site, *flags, *outputs, site.script(REPORT), "--b", "a b", "--on-hang=x")
    assert site.exit_codes() == [0, 0]
    files = [
        {
            re.sub(r"^.*/attempt", "", str(path)): path.read_text()
            for path in (site.folder / name).rglob("*.log")
        }
        for name in ("theirs", "ours")
    ]
    assert (files[1], len(files[1]), seen(nodes[1])) == (files[0], 3, seen(nodes[0]))
    assert (len(seen(nodes[1])), "".join(files[1].values()).count("SEEN")) == (2, 3)
    stored = [(line.rank, line.stream, line.text[:6]) for line in site.stored()]
    assert sorted(stored, key=lambda line: line[0]) == [
        (rank, *line) for rank in (0, 1) for line in (("stdout", "SEEN {"), ("stderr", "SEEN o"))
    ]


def test_failures_give_the_same_exit_code_restarts_and_error_file(site):
    script = site.script("""
        import os
        from torch.distributed.elastic.multiprocessing.errors import record
        print("SEEN attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
        record(lambda: {}["label"])()
    """)
    theirs, ours = both(site, "--max-restarts=1", script, env={"TORCHELASTIC_ERROR_FILE": "{}.json"})
    assert (site.exit_codes(), seen(ours), len(seen(ours))) == ([1, 1], seen(theirs), 2)
    errors = [
        json.loads((site.folder / f"{name}.json").read_text())["message"] for name in ("theirs", "ours")
    ]
    assert [(error["message"], error["errorCode"]) for error in errors] == [("KeyError: 'label'", 1)] * 2
    assert "ChildFailedError" in ours.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stdin_and_signals_reach_the_worker(site, number):
    script = site.script("""
        import signal, sys, time
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: sys.exit(print("SEEN signal", number)))
        print("SEEN", input())
        time.sleep(600)
    """)
    nodes = both(site, script, stdin=subprocess.PIPE)
    for node in nodes:
        node.agent.stdin.write(b"typed\n")
        node.agent.stdin.close()
    wait_for(lambda: site.told("SEEN typed") == 2, "both workers")
    for node in nodes:
        node.agent.send_signal(number)
    assert site.exit_codes() == [1, 1]
    assert seen(nodes[1]) == seen(nodes[0]) == [f"SEEN signal {number.value}", "SEEN typed"]
    assert (site.moment.state, site.moment.findings) == ("stopped", [])


@pytest.mark.parametrize(("flag", "code"), [("--nproc-per-node=many", 1), ("--no-such-flag", 2)])
def test_bad_flags_give_the_same_exit_code(site, flag, code):
    both(site, flag, site.script(""))
    assert (site.exit_codes(), open_log().jobs()) == ([code, code], [])


def test_a_warm_spare_sees_what_a_cold_worker_sees(site):
    site.script(
        REPORT
        + """
    if seen["TORCHELASTIC_RESTART_COUNT"] == "0":
        import time, torch
        torch.optim.SGD([torch.ones(1)]).step()  # spares start after the first step
        while not os.path.exists("fail"):
            time.sleep(0.05)
        sys.exit(3)
    sys.stdout.reconfigure(encoding="utf-8")  # both ask more of stdout than a pipe can do
    os.fsync(1)
    """,
        "report.py",
    )
    nodes = [
        site.start("--warm-spares", "--max-restarts=1", "--tee=3", *how, "x")
        for how in (["report.py"], ["-m", "report"])
    ]

    def has_spare(node):
        return any(
            "spare.py" in " ".join(child.cmdline()) for child in psutil.Process(node.agent.pid).children()
        )

    wait_for(lambda: all(map(has_spare, nodes)), "the spares")
    (site.folder / "fail").touch()
    assert site.exit_codes() == [0, 0]
    for node in nodes:
        cold, warm = (json.loads(line.partition("SEEN")[2]) for line in seen(node) if "{" in line)
        assert warm == cold | {"TORCHELASTIC_RESTART_COUNT": "1"}
    assert site.moment.job.round.workers[0].warm
    assert [line.stream for line in site.stored(round=2)] == ["stdout", "stderr"]

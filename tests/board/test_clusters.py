"""Real clusters and their dashboards, from a plain script and from `launch`."""

import os
import pty
import re
import select
import subprocess
import sys
from urllib.request import urlopen

from tests.waiting import wait_for

LAUNCH = [sys.executable, "-m", "elasticboard", "launch", "--nodes=1", "--max-restarts=0", "--port=0"]

SCRIPT = """
import pathlib, sys, time
import psutil
import elasticboard as eb

def work(folder):
    import os
    pathlib.Path(folder, f"{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}").touch()
    while not os.path.exists("enough"):
        time.sleep(0.05)

def seen(*names):
    return lambda: all(pathlib.Path(name).exists() for name in names)

with eb.LocalCluster(work, nodes=1, max_nodes=2, args=["."]) as cluster:
    pages = [cluster.job.dashboard(), cluster.job.at(time.time()).dashboard(), cluster.dashboard()]
    cluster.wait(seen("0-of-1"))
    try:
        cluster.scale(3)
    except eb.CommandError as error:
        print(error)
    cluster.scale(2)
    cluster.wait(seen("0-of-2", "1-of-2"))
    pathlib.Path("enough").touch()
    print(cluster.wait(), cluster.job.name, cluster.job.world_size)
left = [child.cmdline() for child in psutil.Process().children()]
print(len({page.url for page in pages}), "dashboard;", left)
print([name for name in ("panel", "bokeh", "pandas", "torch") if name in sys.modules])
"""


def test_a_plain_script_runs_a_cluster_without_panel_or_torch_and_closing_ends_it_all(tmp_path, no_leaks):
    (tmp_path / "drive.py").write_text(SCRIPT)
    ran = subprocess.run([sys.executable, "drive.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "3 is out of range" in ran.stdout
    assert ran.stdout.endswith("succeeded work 2\n1 dashboard; []\n[]\n")
    assert "work: succeeded" in ran.stderr


def test_in_a_terminal_launch_keeps_the_board_until_ctrl_c_and_a_script_gets_the_code_at_once(
    tmp_path, no_leaks
):
    (tmp_path / "fails.py").write_text("raise KeyError('no such column')")
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def held():
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 65536))
        return re.search(rb"stays until Ctrl-C: (http://[^/]+)/\S*\s", screen)

    in_terminal = ["setsid", "--ctty", "--wait", *LAUNCH, "--board-log=held", "fails.py"]
    with subprocess.Popen(in_terminal, stdin=terminal, stdout=terminal, stderr=terminal) as person:
        try:
            scripted = subprocess.run([*LAUNCH, "fails.py"], stdin=subprocess.DEVNULL, capture_output=True)
            assert (scripted.returncode, b"Dashboard: http" in scripted.stdout) == (1, True)
            with urlopen(wait_for(held, "the job to end")[1].decode() + "/metrics") as metrics:
                assert b'state="failed"} 1.0' in metrics.read()
        finally:
            os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert person.returncode == 1

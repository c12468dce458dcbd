"""`attach` on a job whose processes have not finished their imports."""

import os
import sys

import psutil
import pytest

from agent_plugin.attach import main, monitor, ptrace, starting
from agent_plugin.attach.discovery import LocalJob, Survey
from agent_plugin.attach.processes import Python
from agent_plugin.monitor import spy
from agent_plugin.observer.errors import CannotObserve
from agent_plugin.observer.options import Options
from elasticboard.reading.feed import Feed
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def one_sample(monkeypatch):
    """`attach` speaks after its first look, and leaves this process's signals alone."""
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setattr(main, "FIRST_VERDICT_AFTER", 0)
    monkeypatch.setattr(main, "FIRST_SAMPLES", 1)


@pytest.fixture
def importing(site):
    """A launcher that starts its rank once something has been written to `pipe`."""
    os.mkfifo("pipe")
    site.script("print('importing', flush=True); open('pipe').read()", "slow_library.py")
    site.script("import time; print('working', flush=True); time.sleep(200)", "work.py")
    script = site.script("""
        import os, subprocess, sys
        import slow_library
        place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        subprocess.run([sys.executable, "work.py"], env=os.environ | place)
    """)
    node = site.start(script, launcher=(sys.executable,))
    wait_for(lambda: site.told("importing"), "the import")
    return node.agent.pid


def test_it_waits_for_imports_and_for_a_stack_that_can_be_read(site, importing, monkeypatch):
    said = []

    def finish_import(text):
        said.append(text)
        (site.folder / "pipe").write_text("")
        wait_for(lambda: site.told("working"), "the rank")

    job = main.find(importing, None, None, finish_import)
    assert said == [f"Process {importing} is still starting. Waiting for it to show its rank."]
    assert [job.ranks[0].pid] == [child.pid for child in psutil.Process(importing).children()]

    dump, torn = ptrace.dump, [spy.Unreadable("Failed to copy PyCodeObject")] * 2

    def torn_at_first(pid):
        if torn:
            raise torn.pop()
        return dump(pid)

    monkeypatch.setattr(ptrace, "dump", torn_at_first)
    assert main.attach(job, True, Options(None, "", "", 300), said.append) == 0
    assert said[1].startswith("Attached to rank 0 of 1 (work.py)")


def test_an_import_that_never_ends_is_named(importing, monkeypatch):
    monkeypatch.setattr(starting, "LONGEST_WAIT", 0.0)
    with pytest.raises(CannotObserve, match=f"Process {importing} is still starting after"):
        main.find(importing, None, None, print)


def test_a_rank_that_shows_late_keeps_its_number(monkeypatch):
    """Only inside `init_process_group` does a spawned worker tell its number in the job."""
    me = Python.of(psutil.Process())
    found = LocalJob(me.pid, "train.py", "train", 4, {3: me}, [3], local_count=2, offset=2)
    later = LocalJob(me.pid, "train.py", "train", None, {0: me, 1: me}, [0, 1], local_count=2, numbered=False)
    monkeypatch.setattr(monitor, "survey", lambda processes: Survey([later], []))
    monkeypatch.setattr(monitor, "SEARCH_EVERY", -1)
    monkeypatch.setattr(ptrace, "dump", lambda pid: [spy.Thread([spy.SpyFrame("train", "train.py", 1)])])
    main.attach(found, True, Options(None, "", "", 300), print)
    assert sorted(Feed.open().refresh().job.round.workers) == [2, 3]

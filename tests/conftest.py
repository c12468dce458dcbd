import os
import secrets
import time

import psutil
import pytest

MARK = "ELASTICBOARD_TEST_MARK"


def marked_processes(mark):
    """Every live process that descends from the test, also those that lost their parent."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
        except psutil.Error:
            continue
    return found


@pytest.fixture
def no_leaks(monkeypatch):
    """Fails the test if a process that it started outlives it. Gives a function that lists them."""
    mark = secrets.token_hex(8)
    monkeypatch.setenv(MARK, mark)
    yield lambda: marked_processes(mark)
    deadline = time.monotonic() + 10
    while (leaked := marked_processes(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    names = [" ".join(process.cmdline())[:200] for process in leaked]
    for process in leaked:
        process.kill()
    assert not names, f"leaked processes: {names}"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test sees the developer's log or leaves files in the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ELASTICBOARD_LOG", raising=False)

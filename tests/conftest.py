import contextlib
import os
import secrets
import time

import psutil
import pytest

from benchmarks.etcd_server import ETCD, Etcd

MARK = "ELASTICBOARD_TEST_MARK"


def pytest_collection_modifyitems(items):
    """Real jobs first and the quick tests last, so that parallel workers finish together."""
    quick = ("core", "diagnosis", "importers")
    items.sort(key=lambda item: (item.path.parent.name in quick, item.path.parent.name != "real"))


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


def need_etcd():
    if not ETCD:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("etcd is not installed: run `make servers`")


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    """For tests that leave it running and keep to a prefix of their own."""
    need_etcd()
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def start_etcd(tmp_path, no_leaks):
    need_etcd()
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            Etcd(tmp_path / f"etcd-{secrets.token_hex(2)}", *args, **options)
        )

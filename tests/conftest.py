import contextlib
import os
import secrets
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.etcd_server import ETCD, Etcd
from tests.alerts.inbox import Inbox
from tests.skipping import skip_outside_ci

MARK = "ELASTICBOARD_TEST_MARK"
QUICK_IMPORTS = str(Path(__file__).with_name("quick_imports"))

# A test that uses one of these, also through another fixture, starts an agent, a browser or a server.
SLOW_FIXTURES = {"site", "browser", "shared_etcd", "start_etcd", "control_plane"}
# The folders with the longest tests run first, so that parallel workers finish together.
LONGEST_FIRST = ("kube", "board", "real", "cluster", "foreign")
# Folders and modules that compare a script's behaviour with and without elasticboard. `quick_imports` would
# hide a change in when its objects are collected.
ORDINARY_IMPORTS = {"probe", "test_drop_in", "test_harmless", "test_signals", "test_watch"}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts an agent, a browser or a server; not in make test-fast")


def is_slow(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        return True
    if "url" in item.fixturenames and shares_a_fixture(item):  # the address of a module's dashboard
        return True
    # Processes that could leak are jobs or servers, except for the plain Pythons that the probe is tried in.
    return "no_leaks" in item.fixturenames and item.path.parent.name != "probe"


def shares_a_fixture(item):
    """Whether the test uses a fixture that is set up once for its module."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(overrides[-1].scope in ("module", "class") for overrides in definitions)


def place_in_the_run(item):
    folder = item.path.parent.name
    position = LONGEST_FIRST.index(folder) if folder in LONGEST_FIRST else len(LONGEST_FIRST)
    is_quick = not (item.get_closest_marker("slow") or shares_a_fixture(item))
    return is_quick, position


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(items):
    """Marks the slow tests, keeps those that share a fixture on one worker, and puts the quick ones last."""
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if "control_plane" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("control_plane"))
        elif shares_a_fixture(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=place_in_the_run)


@pytest.hookimpl(wrapper=True)  # a fixture would come too late for what a module's fixtures start
def pytest_runtest_protocol(item):
    """Makes the Pythons that a test starts load `quick_imports/sitecustomize.py`."""
    with pytest.MonkeyPatch.context() as patch:
        if ORDINARY_IMPORTS.isdisjoint((item.path.parent.name, item.path.stem)):
            patch.setenv("PYTHONPATH", QUICK_IMPORTS, prepend=os.pathsep)
        return (yield)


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


@pytest.fixture(autouse=True, scope="session")
def own_settings(tmp_path_factory):
    """No test sends the developer an alert, fills their cache or finds their Kubernetes cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(tmp_path_factory.mktemp("kube") / "no-such-config"))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        patch.delenv("ELASTICBOARD_ALERT", raising=False)
        patch.delenv("ELASTICBOARD_URL", raising=False)
        patch.setenv("ELASTICBOARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test sees the developer's log or leaves files in the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ELASTICBOARD_LOG", raising=False)


@pytest.fixture
def inbox():
    """A receiver of alerts, on loopback."""
    with contextlib.closing(Inbox()) as server:
        yield server


def need_etcd():
    if not ETCD:
        skip_outside_ci("etcd is not installed: run `make servers`")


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

"""--port-range, and the check that a log is shared."""

import argparse
import contextlib
import socket

import pytest

from agent_plugin.fallback import unshared_log
from agent_plugin.startup.ports import Ports, parse_range
from elasticboard.events import NodeExited
from elasticboard.log import Recorder, open_log

OWN_ADDRESS = "127.0.94.1"  # so that the fixed ports below are free, whatever else runs


@pytest.mark.parametrize("text", ["", "29410", "9-1", "0-9", "1-65536", "1-4", "a-b", "1-9,11-19", "٣-٩"])
def test_what_is_no_usable_range_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        parse_range(text)


def test_ports_are_taken_in_turn_around_the_rendezvous_and_those_in_use():
    ports = Ports(parse_range("19500-19504"), reserved=19502)
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_server((OWN_ADDRESS, 19500)))
        stack.enter_context(kept := ports.listen(OWN_ADDRESS))
        rounds = []
        for _ in range(4):
            with ports.listen(OWN_ADDRESS) as store:
                rounds.append(store.getsockname()[1])
        assert rounds[:2] == rounds[2:] and {kept.getsockname()[1], *rounds} == {19501, 19503, 19504}
        for _ in range(2):
            stack.enter_context(ports.listen(OWN_ADDRESS))
        with pytest.raises(OSError, match="Every port of --port-range=19500-19504 is in use"):
            ports.listen(OWN_ADDRESS)


@pytest.mark.parametrize(("their_log", "warnings"), [("ours", 0), ("theirs", 1)])
def test_a_node_is_warned_only_if_no_other_writes_to_its_log(their_log, warnings, monkeypatch):
    monkeypatch.setattr(unshared_log, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(unshared_log, "VISIBLE_WITHIN", 0.02)
    monkeypatch.setattr(unshared_log, "CACHED_VISIBLE_WITHIN", 0.02)
    recorders = [Recorder(open_log("ours"), "gpu.1"), Recorder(open_log(their_log), "gpu.1.lab/2")]
    for recorder in recorders:
        recorder.attach("job")
        recorder.emit(NodeExited("left"))
        recorder.close(timeout=60)
    said = []
    unshared_log.SharingCheck(recorders[0], said.append).check(["gpu.1.lab/2"])
    assert len(said) == warnings

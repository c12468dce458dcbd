"""Measurements of real processes under a real monitor."""

import signal
import sys

import pytest

from agent_plugin.monitor.measuring import collector
from agent_plugin.startup.flags import disable_metrics
from elasticboard import events as ev
from tests.probe.watched import Watched

# It counts its steps itself, since importing torch would take most of the test's time.
SCRIPT = """
import os, signal, sys
import elasticboard as eb

probe = sys.modules["_elasticboard_probe"].current
sys.modules["_elasticboard_probe"].torch_compat.in_backward = lambda: False
if os.fork() == 0:
    eb.log(child=1)
    os._exit(0)
os.wait()
for step in range(1, 301):
    probe.meter.record("loss", float("inf") if step > 297 else 1 / step)
    probe.progress.steps._advance(1, False)
    eb.log(step=10 * step, accuracy=step / 2)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "job").mkdir()
    with Watched(tmp_path / "job") as watched:
        yield watched


def run(watched):
    assert watched.finish(watched.start(sys.executable, "-c", SCRIPT)) == -signal.SIGKILL
    return watched.moment


def test_a_sigkill_loses_no_value_and_detectors_see_them_all(watched, monkeypatch):
    seen = []

    class Detector:
        def see(self, worker, values):
            seen.extend(sample.step for sample in values.get("loss", ()))
            return []

    monkeypatch.setattr(collector, "DETECTORS", (Detector,))
    monkeypatch.setenv("ELASTICBOARD_PROBE_OFF", "phases")  # timing a step takes torch
    moment = run(watched)
    assert seen == list(range(1, 301))
    values = {(item.name, item.step): item.value for item in moment.measured()}
    assert [values["loss", step] for step in range(1, 298)] == [1 / step for step in range(1, 298)]
    assert (values["accuracy", 3_000], ("child", 0) in values) == (150, False)
    [first] = moment.job.all(ev.NonFiniteValue)
    assert (first.name, first.step, first.value) == ("loss", 298, "inf")
    assert moment.job.dropped == 0


def test_with_no_metrics_nothing_is_stored(watched, monkeypatch):
    monkeypatch.setenv("ELASTICBOARD_PROBE_OFF", "exits")
    disable_metrics()
    moment = run(watched)
    assert (moment.job.round.steps, list(moment.measured())) == (300, [])
    assert not moment.job.all(ev.NonFiniteValue)
    assert not any(pulse.measured for pulse in moment.job.round.pulses.values())

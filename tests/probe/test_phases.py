"""The marks that the probe sets in real steps of torch, and the times that it makes of them."""

import gc
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules import module as module_file
from torch.utils.data import dataloader

from agent_plugin.probe.messages import PHASES
from agent_plugin.probe.timing import timer as timer_file
from agent_plugin.probe.timing.averaging import PhaseMeans
from agent_plugin.probe.timing.collector import CollectorClock
from agent_plugin.probe.timing.splitting import Sample, Splitter
from agent_plugin.probe.timing.timer import MarkedStep, PhaseTimer, Totals
from elasticboard.reading.curves import Measured
from elasticboard.reading.phases import step_phases
from tests.probe.recorded import new_progress


class Script:
    """A training loop around a timer whose clock moves only when the loop says so."""

    def __init__(self, monkeypatch):
        self.now = 100.0
        monkeypatch.setattr(timer_file, "monotonic", lambda: self.now)
        monkeypatch.setattr(
            timer_file, "CollectorClock", lambda: SimpleNamespace(total=[0], start=int, stop=int)
        )
        self.progress = new_progress()
        self.progress.groups["0"] = [0, 1]
        self.timer = PhaseTimer(self.progress._channel, self.progress, SimpleNamespace(blocked_since=0.0))
        for owner, name in (
            (dataloader.DataLoader, "__iter__"),
            (dataloader._BaseDataLoaderIter, "__next__"),
        ):
            monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
        self.timer.watch_loaders(dataloader)
        self.model = torch.nn.Linear(4, 1)
        self.model.register_forward_hook(lambda *_: self.spend(3))
        self.model.weight.register_hook(self._gradient)

    def spend(self, seconds):
        self.now += seconds

    def _gradient(self, _):
        self.spend(5)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self.spend(7))  # as DDP waits

    def backward(self, loss):
        finish = self.timer.backward_began((loss,))
        loss.backward()
        if finish:
            finish(None, None)

    def step(self, closure=lambda: None, seconds=1):
        self.timer._optimizer_began()
        closure()
        self.spend(seconds)
        self.progress.steps.count += 1
        self.progress.steps.times.add(self.now)
        self.timer.step_ended(self.progress.steps.count, self.now)

    def loader(self):
        def collate(batch):
            self.spend(2)
            return torch.nn.Identity()(torch.stack(batch))

        return iter(dataloader.DataLoader(list(torch.ones(100, 4)), batch_size=2, collate_fn=collate))

    def latest(self):
        return named(Splitter().split(self.timer.finished[-1]))


def named(timed):
    return {phase: seconds for phase, seconds in zip(PHASES, timed["seconds"], strict=True) if seconds}


@pytest.fixture
def script(monkeypatch):
    script = Script(monkeypatch)
    yield script
    script.timer.stop()
    assert module_file.torch is torch and script.progress._channel.dropped == 0


PASSES = {"data": 2, "forward": 3, "backward": 5, "waiting": 7}


@pytest.mark.parametrize("batches", [1, 3])
def test_a_step_is_split_into_its_phases_and_the_wait_is_taken_out_of_backward(script, batches):
    loader = script.loader()
    for _ in range(2):
        for _ in range(batches):
            script.backward(script.model(next(loader)).sum())
        script.spend(0.5)
        script.step()
        script.spend(0.25)
    expected = {phase: batches * seconds for phase, seconds in PASSES.items()}
    assert script.latest() == expected | {"optimizer": 1, "other": 0.75}
    assert script.timer.finished[-1].input_size == batches * 8


def test_passes_inside_an_optimizers_closure_are_not_the_optimizers(script):
    loader = script.loader()
    for _ in range(2):
        batch = next(loader)
        script.step(lambda batch=batch: script.backward(script.model(batch).sum()))
    assert script.latest() == PASSES | {"optimizer": 1}


def test_compiled_code_begins_the_forward_pass_and_is_not_compiled_again(script):
    graphs, layer = [], torch.nn.Linear(4, 1)
    layer.register_forward_hook(lambda *_: None)  # Dynamo then traces `_call_impl`
    compiled = torch.compile(
        lambda batch: layer(batch).sum(),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for _ in range(3):
        script.spend(2)
        loss = compiled(torch.ones(4))
        script.spend(3)
        script.backward(loss)
        script.step()
    assert (script.latest(), len(graphs)) == ({"data": 2, "forward": 3, "optimizer": 1}, 1)


def test_few_of_many_quick_steps_are_timed_and_all_have_their_share(script):
    for number in range(2_001):
        script.spend(0.004)
        if number == 1_000:
            script.spend(2)
            script.progress.steps.times.add_save(script.now - 2, 2)
        script.step(seconds=0.006)
    timed = list(map(Splitter().split, script.timer.finished))
    assert 20 < len(timed) < 250 and {item["step"] % 4 for item in timed} == {0, 1, 2, 3}
    means = PhaseMeans()
    rows = [*itertools.chain.from_iterable(map(means.add, timed)), *means.finish()]
    counts = [later - sooner for sooner, later in itertools.pairwise([1, *(row.step for row in rows)])]
    totals = [
        sum(row.seconds[at] * count for row, count in zip(rows, counts, strict=True)) for at in range(8)
    ]
    steps = rows[-1].step - 1
    expected = {"optimizer": 0.006 * steps, "save": 2, "other": 0.004 * steps}
    assert named({"seconds": totals}) == pytest.approx(expected, rel=0.001)
    assert rows[0].step == 16


class FakeGpu:
    """Passes each event `lag` seconds after the host has recorded it."""

    def __init__(self, script):
        self.script, self.lag, self.recorded = script, 0.0, 0

    def current_stream(self, device):
        return device

    def Event(self, enable_timing):
        event = SimpleNamespace()

        def record(_):
            self.recorded += 1
            event.at = self.script.now + self.lag

        event.record, event.query = record, lambda: event.at <= self.script.now
        event.elapsed_time = lambda later: (
            1000 * (later.at - event.at) if later.query() else pytest.fail("early")
        )
        return event


def test_on_a_gpu_the_times_are_those_of_its_events_which_are_read_later(script, monkeypatch):
    gpu = FakeGpu(script)
    monkeypatch.setattr(torch, "cuda", gpu)

    def train():
        script.model(torch.ones(4))
        gpu.lag += 10  # the forward pass takes that much longer on the GPU
        finish = script.timer.backward_began((SimpleNamespace(is_cuda=True, is_cpu=False, device=0),))
        if finish:
            finish(None, None)
        script.step()
        script.spend(gpu.lag)  # as in `loss.item()`
        gpu.lag = 0

    train()
    train()
    assert not script.timer.finished
    train()
    assert (script.timer.clock, script.latest()) == ("gpu", {"forward": 13, "optimizer": 1})
    recorded = gpu.recorded
    script.progress.graphs._open.add(1)
    train()
    assert gpu.recorded == recorded


def marked(*marks):
    totals = Totals(1, 0.0, 0.0, 0.0)
    step = MarkedStep(totals, totals)
    step.marks = list(marks)
    return step


def test_saves_and_collections_are_taken_out_of_the_phase_that_they_interrupt():
    step = marked(("gap", 0, 0, 0), ("data", 4, 3, 0), ("forward", 5, 3, 0), ("gap", 9, 3, 1.5))
    assert named(Splitter().split(step)) == {"other": 1, "save": 3, "data": 1, "forward": 2.5, "gc": 1.5}


def test_without_a_loader_samples_tell_the_top_of_the_loop_from_its_end():
    step, splitter = marked(("gap", 0, 0, 0), ("forward", 10, 0, 0), ("gap", 11, 0, 0)), Splitter()
    forward = [("module.py", 1, "_call_impl"), ("train.py", 21, "main")]
    fetching, logging = [("train.py", 5, "batches"), ("train.py", 20, "main")], [("train.py", 25, "main")]
    samples = [Sample(at + 0.5, logging if at < 3 else fetching, False) for at in range(10)]
    assert splitter.place_samples(step, samples, forward) == ["other"] * 3 + ["data"] * 7
    assert named(splitter.split(step)) == {"other": 3, "data": 7, "forward": 1}


def test_collections_are_timed_without_python_code_in_which_a_signal_would_be_lost():
    clock, events = CollectorClock(), []
    gc.collect(0)
    before = list(gc.callbacks)
    clock.start()
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_filename)))
    gc.collect(0)
    sys.setprofile(None)
    clock.stop()
    assert clock.total[0] > 0 and gc.callbacks == before
    assert not [file for event, file in events if event == "call" and "agent_plugin" in file]


def test_rows_of_phases_say_how_many_steps_they_stand_for():
    values = [Measured(1.0, 1, 0, step, f"phase/{phase}", 0.5) for step in (12, 4) for phase in PHASES]
    rows = step_phases([*values, Measured(1.0, 1, 0, 5, "phase/mine", 1.0)])
    assert [(row.step, row.steps, sum(row.seconds)) for row in rows] == [(4, 1, 4.0), (12, 8, 4.0)]

"""Values on a GPU, which is made up: its work is a queue that runs when the test says so."""

import math
from types import SimpleNamespace

import pytest
import torch

from agent_plugin.probe import torch_compat
from agent_plugin.probe.measuring import device_copies

OPTIMIZER = SimpleNamespace(param_groups=[{"lr": 0.1}])


class OnGpu:
    """A tensor that has no method by which the host could wait for its value."""

    is_cpu, device = False, torch.device("cuda", 0)

    def __init__(self, *values):
        self.values = values

    def numel(self):
        return len(self.values)

    def dim(self):
        return 1

    def detach(self):
        return self


class Gpu:
    """Stands for the pinned memory too."""

    def __init__(self):
        self._host = torch.zeros(device_copies.SLOTS, dtype=torch.float64)
        self.data_ptr = self._host.data_ptr
        self.queue = []
        self.capturing = False

    def __getitem__(self, slots):
        def copy(source, non_blocking=False):
            assert non_blocking
            assert not self.capturing
            self.queue.append((slots, source.values))

        return SimpleNamespace(copy_=copy)

    def run(self, copies=None):
        for slots, values in self.queue[:copies]:
            self._host[slots] = torch.tensor(values, dtype=torch.float64)
        del self.queue[:copies]


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    statistics = {"allocated_bytes": {"all": {"current": 5, "peak": 9}}}
    monkeypatch.setattr(device_copies, "_pinned_slots", lambda: gpu)
    monkeypatch.setattr(torch_compat, "readable", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: statistics)
    return gpu


def step(probed, *losses):
    for loss in losses:
        probed.progress.backward_passes.on_backward((OnGpu(loss),))
    probed.progress.steps._note_optimizer(OPTIMIZER, skipped=False)


def test_a_loss_is_read_once_the_gpu_has_got_there_and_keeps_its_step(probed, gpu):
    step(probed, 1.0, 2.0)
    step(probed, 4.0, 0.5)
    gpu.run(1)
    probed.meter.tick()
    assert (probed["loss"], probed["lr"]) == ([], [(1, 0.1), (2, 0.1)])
    gpu.run()
    probed.meter.tick()
    assert probed["loss"] == [(1, 3.0), (2, 4.5)]
    assert (probed["gpu_memory"], probed["gpu_memory_peak"]) == ([(2, 5)], [(2, 9)])
    assert probed.channel.dropped == 0


def test_a_nan_on_the_gpu_is_told_from_a_value_that_has_not_arrived(probed, gpu):
    step(probed, 1.0)
    probed.progress.backward_passes.on_backward((OnGpu(math.nan),))
    gpu.run()
    probed.meter.tick()
    assert [(at, str(value)) for at, value in probed["loss"]] == [(1, "1.0"), (2, "nan")]


def test_nothing_is_copied_during_a_capture(probed, gpu):
    probed.progress.graphs.capturing.set(True)
    step(probed, 1.0)
    probed.meter.record("own", OnGpu(1.0))
    probed.progress.graphs.capturing.set(False)
    gpu.capturing = True  # one that has not gone through `CUDAGraph`
    step(probed, 2.0)
    gpu.capturing = False
    assert gpu.queue == []
    step(probed, 3.0)
    gpu.run()
    probed.meter.tick()
    assert (probed["loss"], probed.channel.dropped) == ([(3, 3.0)], 0)


def test_a_gpu_that_lags_never_has_a_slot_reused(probed, gpu, monkeypatch):
    monkeypatch.setattr(device_copies, "SLOTS", 8)
    begun, received = [], []
    for number in range(200):
        values = [float(number)] * (1 + number % 3)
        if probed.meter.read(OnGpu(*values), received.append):
            begun.append(values)
        if number % 5 == 0:
            gpu.run(3)
            probed.meter.poll()
    gpu.run()
    probed.meter.poll()
    assert received == begun
    assert 50 < len(begun) < 200

"""What is read of a real process, and the search for the variable that grows."""

import mmap
import os
import weakref
from types import SimpleNamespace

import msgspec
import pytest
import torch

from agent_plugin.monitor import messages, sources
from agent_plugin.monitor.memory.lines import adding_line, likeliest
from agent_plugin.monitor.memory.usage import usage
from agent_plugin.probe import holders
from agent_plugin.probe.frames import Ownership

MIB = 2**20


def test_a_mapped_file_does_not_count_and_an_allocation_does():
    before = usage([os.getpid()]).held
    library = max(os.scandir(os.path.join(torch.__path__[0], "lib")), key=lambda file: file.stat().st_size)
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 64 * MIB, prot=mmap.PROT_READ) as mapped:
        sum(mapped[::4096])
        assert usage([os.getpid()]).held - before < 16 * MIB
    with mmap.mmap(-1, 64 * MIB) as allocated:
        allocated[::4096] = bytes(64 * MIB // 4096)
        assert usage([os.getpid()]).held - before > 48 * MIB


class Model:
    def __init__(self):
        self.outputs = {"train": []}

    def __len__(self):
        raise AssertionError("the script's code was called")


@pytest.fixture
def search(monkeypatch):
    """Has `step` end a step, and `found` give the name and the line of what explains so many bytes a step."""
    monkeypatch.setattr(holders, "APART_SECONDS", 0)
    sent, steps = [], SimpleNamespace(count=0, errands={})
    ownership = Ownership(os.path.dirname(os.__file__), "")
    holders.HolderSearch(SimpleNamespace(send=sent.append), ownership, steps).begin()

    def step():
        steps.count += 1
        for errand in list(steps.errands.values()):
            errand()

    def found(per_step):
        [message] = sent
        holder = likeliest(msgspec.convert(message, messages.Holders).holders, per_step, on_gpu=False)
        return holder and (holder.name, adding_line(holder).source)

    yield SimpleNamespace(step=step, found=found)
    sources.forget()


def test_the_container_that_explains_the_growth_is_named(search):
    def train():  # pytest's asserts use `locals`, so the probe would leave this test's own alone
        model, losses = Model(), []
        for _ in range(5):
            losses.append(1.5)
            model.outputs["train"].append({"logits": torch.ones(1_000)})
            search.step()

    train()
    assert search.found(4_000) == ("outputs", 'model.outputs["train"].append({"logits": torch.ones(1_000)})')
    assert search.found(MIB) is None


def test_a_sum_that_keeps_its_graphs_is_named(search):
    def train():
        weight, total = torch.ones(1, requires_grad=True), 0
        for _ in range(5):
            total += weight.sum()
            search.step()

    train()
    assert search.found(MIB) == ("total", "total += weight.sum()")


def test_the_search_keeps_nothing_alive(search):
    def train():
        batch = torch.ones(1)
        alive = weakref.ref(batch)
        search.step()
        del batch
        return alive()

    assert train() is None

import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils import clip_grad

from agent_plugin.probe import torch_compat
from tests.measuring.probed import Probed


@pytest.fixture
def probed(monkeypatch):
    """Patches this process's torch as the probe would, for one test."""
    optimizers = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimizers, "_global_optimizer_post_hooks", OrderedDict())
    for owner, name in (
        (torch.autograd, torch_compat.RUN_BACKWARD),
        (torch.autograd.graph, torch_compat.RUN_BACKWARD),
        (torch.amp.GradScaler, "step"),
        (clip_grad, torch_compat.CLIP_WITH_NORM),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is restored
    probed = Probed()
    probed.progress.backward_passes.watch(torch.autograd)
    probed.progress.steps.watch_optimizers(optimizers)
    probed.progress.steps.watch_grad_scaler(torch.amp.grad_scaler)
    probed.curves.watch_clipping(clip_grad)
    monkeypatch.setitem(sys.modules, "_elasticboard_probe", SimpleNamespace(current=probed))
    with probed.reader.memory:
        yield probed

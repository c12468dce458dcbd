"""Trains a compiled model through several acts, each of which ends when the test makes a file of its name."""

import os
import time
from pathlib import Path

import torch

torch._dynamo.config.error_on_recompile = True


def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(forward, optimizer):
    optimizer.zero_grad()
    forward(torch.randn(8, 4)).pow(2).mean().backward()
    optimizer.step()


model, optimizer = make()
compiled = torch.compile(model, backend="eager", fullgraph=True)
steps = 0


def train():
    global steps
    step(compiled, optimizer)
    steps += 1
    time.sleep(0.01)


def act(name, work=train):
    Path(f"in-{name}").touch()
    while not os.path.exists(name):
        work()


def train_until_recorded():
    while not torch.autograd._profiler_enabled():
        train()
    train()


def own_profile(profile):
    """Returns whether the script's own profiler has seen its step. It prints, so it is kept off stderr."""
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with profile:
        train()
    os.dup2(stderr, 2)
    return "aten::addmm" in {event.key for event in profile.key_averages()}


train()
act("plain")
act("idle", lambda: time.sleep(0.01))

train_until_recorded()
act("evaluation", lambda: (torch.ones(2).sum(), time.sleep(0.01)))
assert not torch.autograd._profiler_enabled()

for own in (torch.profiler.profile, torch.autograd.profiler.profile):
    train_until_recorded()
    assert own_profile(own())

with torch.profiler.profile(schedule=torch.profiler.schedule(wait=10**9, warmup=1, active=1)):
    act("scheduled")

unprofiled, its_optimizer = make()
for _ in range(steps):
    step(unprofiled, its_optimizer)
print("equal" if all(map(torch.equal, model.parameters(), unprofiled.parameters())) else "different")

Path("in-end").touch()
train_until_recorded()

"""Uses what the probe wraps in torch, and sizes the Flight Recorder after the import."""

import copy
import gc
import io
import logging
import os
import pickle
import time
import traceback
import warnings
import weakref

import elasticboard as eb
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

results = open("results.csv", "w")
time.sleep(0.6)
os.environ["TORCH_FR_BUFFER_SIZE"] = "2500"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(2600):
    dist.all_reduce(torch.zeros(1))
print(len(pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))["entries"]))
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")


@torch.compile(backend="eager", fullgraph=True)
def evaluate(batch):
    model.eval()
    output = model(batch)
    eb.log(output=output.sum())
    return output


@torch.compile(backend="eager", fullgraph=True)
def clip():
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


for scale in (1.0, float("nan"), 1.0):
    loss = evaluate(torch.ones(2)).sum() * scale
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    clip()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    with open("measured.csv", "a") as measured:
        measured.write(f"{loss.item()},{norm.item()}\n")
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    last_loss = weakref.ref(loss)
    del loss
    print(last_loss(), torch._dynamo.utils.counters["stats"]["unique_graphs"], torch.rand(1))


@torch.compile(backend="aot_eager")
def differentiate(batch):
    model(batch).sum().backward()
    return model.weight.grad


class Faulty(torch.autograd.Function):
    forward = staticmethod(lambda _, value: value * 2)

    @staticmethod
    def backward(_, gradient):
        warnings.warn("from the script's call of backward", stacklevel=6)
        raise ValueError("in the backward pass")


print(differentiate(torch.ones(2)))
results.write(f"{model.weight.tolist()}\n")
torch.save(model.state_dict(), "old.pt", pickle_protocol=3)
warnings.simplefilter("always")
torch.load("old.pt")
torch.jit.script(model).save("old.pt")
torch.load("old.pt", weights_only=False)  # its warning names this line
os.remove("old.pt")
print(pickle.loads(pickle.dumps(torch.save)) is torch.save, torch.jit.script(model).eval().training)
for call in (
    lambda: torch.load("missing.pt"),
    lambda: torch.save(1, "no/folder.pt"),
    lambda: dist.init_process_group(wrong=1),
    lambda: Faulty.apply(model.bias).sum().backward(),
    lambda: torch.ones(1).backward(),
):
    try:
        call()
    except Exception:
        traceback.print_exc()
for call in (
    lambda: model(torch.ones(3)),
    lambda: next(iter(torch.utils.data.DataLoader([None]))),
    lambda: print(torch.jit.script(model)(torch.ones(2)), torch.fx.symbolic_trace(model).code),
):
    for _ in range(2):  # steps with few phases, and so slow that the next one is timed
        time.sleep(0.3)
        optimizer.step()
    try:
        call()
    except Exception:
        traceback.print_exc()


def train(wrap, steps=2, local=False):
    """Trains a DDP model, of which fingerprints are taken."""
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.Dropout(), torch.nn.Conv2d(4, 1, 3))
    model = wrap(network.to(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(steps):
        batch = torch.randn(1, 2, 8, 8).expand(3, -1, -1, -1)
        (network if local else model)(batch).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(copy.deepcopy(network), io.BytesIO())  # it would warn of a hook on a parameter
    print([weights.tolist() for weights in network.parameters()])
    print([weights._version for weights in network.parameters()], torch.rand(1).item())
    return weakref.ref(network[0].bias), weakref.ref(batch), weakref.ref(optimizer)


torch._logging.set_logs(all=logging.ERROR)  # its warnings have the time and the pid in them
references = [*train(DDP, steps=17), *train(DDP, steps=3, local=True)]
gc.collect()
print([reference() is None for reference in references])
train(lambda network: torch.compile(DDP(network), backend="eager"))
train(lambda network: DDP(torch.compile(network, backend="eager", fullgraph=True)))
counters = torch._dynamo.utils.counters
print(dict(counters["frames"]), dict(counters["stats"]), sum(counters["graph_break"].values()))
dist.destroy_process_group()

"""A DDP training loop with the faults and harmless oddities that its arguments name. See truth.json."""

import argparse
import contextlib
import copy
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("traits", nargs="*")
parser.add_argument("--steps", type=int, default=220)
parser.add_argument("--pause", type=float, default=0.05, help="seconds a step")
parser.add_argument("--fault-at", type=int, default=45)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--store", default="env://", help="where the ranks meet")
args = parser.parse_args()
has = set(args.traits).__contains__

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", args.store, rank=rank, world_size=world)
last = rank == world - 1
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
table = torch.randn(4_000, 8)
split = 2 if has("tensor_parallel") else 1  # so many ranks share each batch
if not has("one_seed"):
    torch.manual_seed(1 + rank // split)
if has("ignored"):
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["4.weight"])
if has("frozen"):
    net[0].requires_grad_(False)
group = None
if has("subgroups"):
    group, _ = dist.new_subgroups(2)
if has("fsdp"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (world // split, split), mesh_dim_names=("data", "tensor"))
    if split > 1:
        from torch.distributed.tensor import parallel

        net = nn.Sequential(net[0], net[2], net[4])
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, mesh["tensor"], plan)
    model = fully_shard(net, mesh=mesh["data"])
elif has("fsdp1"):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=has("own_params"))
elif has("by_hand") or has("unwrapped"):
    model = net
else:
    model = DDP(net, process_group=group)
if has("compiled"):
    model = torch.compile(model, backend="aot_eager")
parameters = list((copy.deepcopy(net) if has("optimizes_a_copy") else net).parameters())
temperature = nn.Parameter(torch.ones([]))
parameters += [temperature] * has("temperature")
if has("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)
elif has("high_rate") or has("zeroes_in_place"):
    optimizer = torch.optim.SGD(parameters, lr=0.01)
else:
    optimizer = torch.optim.Adam(parameters, lr=0.01)
if has("post_local_sgd"):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    if has("hooked"):
        state = local_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], args.fault_at)
        model.register_comm_hook(state, local_hook.post_localSGD_hook)
    stepper = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(1_000, warmup_steps=args.fault_at))
else:
    stepper = optimizer
outer = torch.optim.SGD(parameters, lr=1.0)  # as in DiLoCo
scaler = torch.amp.GradScaler("cpu", enabled=has("amp"))


def rate(step):
    if has("warm_up"):
        return min(1.0, max(0.0, step - 20) / 100)
    if has("schedule_ends"):
        return max(0.0, 1 - step / args.fault_at)
    return 1e4 if has("high_rate") and step >= args.fault_at else 0.995**step


def batch(step):
    if has("noise"):
        return torch.randn(16, 8)
    if has("local_rank_shards"):
        return table[(step * 2 + rank % 2) * 16 % 3_984 :][:16]
    if has("same_later") and step >= args.fault_at:
        return table[step * 16 % 3_984 :][:16]
    return table[torch.randint(len(table), (16,))]


def loss_of(step):
    inputs = batch(step)
    output = (net if has("bypass") and step >= args.fault_at else model)(inputs)
    output = output * temperature if has("temperature") else output
    loss = (output - inputs[:, :1].sin()).pow(2).mean()
    once, for_good = last and step == args.fault_at, last and step >= args.fault_at
    if (has("nan_loss") and once) or (has("nan_for_good") and for_good):
        loss = loss * float("nan")
    if has("nan_gradient") and once:
        loss = loss + (output.sum() * 0).sqrt()
    if has("overflows") and last and step % 30 in (10, 11):
        loss = loss * float("inf")
    return loss / args.accumulate


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= world


def train(step):
    faulty = step >= args.fault_at
    optimizer.zero_grad()
    for part in range(args.accumulate):
        local = part < args.accumulate - 1 or (faulty and (has("no_sync") or has("local_sgd")))
        with model.no_sync() if local and not has("unwrapped") else contextlib.nullcontext():
            loss = loss_of(step)
            scaler.scale(loss).backward()
        time.sleep(args.pause / args.accumulate)
    if has("by_hand"):
        average(item.grad for item in parameters[has("forgets_one") and faulty :])
    if has("zeroes_late"):
        optimizer.zero_grad()
    if has("zeroes_in_place") and faulty:
        optimizer.zero_grad(set_to_none=False)
    finite = all(item.grad.isfinite().all() for item in parameters) if has("skips_bad") else True
    if finite and not (has("skips_alone") and last and step == args.fault_at):
        scaler.step(stepper)
        scaler.update()
    if rank == 0 or not (has("schedules_on_rank_0") and faulty):
        scheduler.step()
    if has("local_sgd") and step % 50 == 0:
        average(item.data for item in parameters)
    if has("outer_steps") and step % 50 == 0:
        for item in parameters:
            item.grad = item.detach().clone()
            average([item.grad])
            item.grad = item.detach() - item.grad
        outer.step()
    if has("logs_loss"):
        dist.all_reduce(loss.detach())
    if has("saves") and rank == 0 and step % 20 == 19:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, f"step-{step + 1}.pt")


def resume():
    """Starts anew from the latest checkpoint. Its keys begin with `module.`, which only the wrapper knows."""
    dist.barrier()
    state = torch.load(f"step-{args.fault_at // 20 * 20}.pt")
    with torch.no_grad():
        for parameter in parameters:
            parameter.zero_()
    (net if has("wrong_keys") else model).load_state_dict(state["model"], strict=False)
    optimizer.load_state_dict(state["optimizer"])


scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
if has("join"):
    for _ in range(4):
        with Join([model]):
            for step in range(args.steps // 4 - 16 * rank):
                train(step)
else:
    for step in range(args.steps):
        if has("resumes") and step == args.fault_at:
            resume()
        train(step)
dist.destroy_process_group()

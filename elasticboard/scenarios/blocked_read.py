"""Trains with DDP; one rank asks a metadata server that accepts the call and never answers."""

import socket
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
server = socket.create_server(("127.0.0.1", 0))
for step in range(80):
    if step == 30 and rank == 2:
        reply = socket.create_connection(server.getsockname()).recv(1024)
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
dist.destroy_process_group()

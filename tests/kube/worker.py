"""A worker that notes its place in `places`, and waits for a code to exit with in `exit`.

It imports no torch, unless the file `train` exists. It then trains alone, and saves its step in `saved`.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path


def train():
    import torch

    import elasticboard as eb

    Path("train").unlink()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    eb.on_save(lambda step: Path("saved").write_text(str(step)))
    while True:
        model(torch.ones(1)).backward()
        optimizer.step()
        time.sleep(0.1)


place = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "GREETING", "HF_TOKEN")}
with open("places", "a") as places:
    places.write(json.dumps({"host": socket.gethostname(), "args": sys.argv[1:], **place}) + "\n")
if Path("train").exists():
    train()
while not Path("exit").exists():
    time.sleep(0.1)
sys.exit(int(Path("exit").read_text() or 0))

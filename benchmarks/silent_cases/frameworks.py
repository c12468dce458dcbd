"""Trains with Transformers' Trainer or with Lightning. Arguments: the framework, and a fault or `healthy`."""

import os
import sys
import time

import torch
from torch import nn

framework, fault = sys.argv[1:]
rank, steps = int(os.environ["RANK"]), 160


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.table = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(0))
        self.served = 0

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        self.served += 1
        is_bad = fault == "nan" and rank == 1 and self.served == 700
        return {"inputs": self.table[index] * (float("nan") if is_bad else 1.0)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"inputs": row} for row in Rows().table)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))

    def forward(self, inputs):
        time.sleep(0.03)
        return {"loss": (self.layers(inputs) - inputs[:, :1].sin()).pow(2).mean()}


if framework == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=steps,
        gradient_accumulation_steps=2,
        warmup_steps=50,
        save_steps=20,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to=[],
    )
    Trainer(Net(), arguments, train_dataset=Rows()).train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_steps=steps,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Module(), torch.utils.data.DataLoader(Stream() if fault == "stream" else Rows(), batch_size=8)
    )

"""Trains and saves with Accelerate, then with Transformers' Trainer; there rank 0 alone waits for ever."""

import threading

import accelerate
import torch
import transformers

accelerator = accelerate.Accelerator(cpu=True)
layer = torch.nn.Linear(4, 1)
layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.01))
for _ in range(3):
    accelerator.backward(layer(torch.randn(2, 4)).pow(2).mean())
    optimizer.step()
accelerator.save_state("state")


class Upload(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3 and state.is_world_process_zero:
            threading.Event().wait()


config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments(
        "trainer", use_cpu=True, max_steps=9, save_steps=2, ddp_backend="gloo", disable_tqdm=True
    ),
    train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64,
    callbacks=[Upload()],
).train()

"""Fine-tunes with Transformers' Trainer. Rank 0 is killed once, while it writes step 6's optimizer."""

import os
import signal
import time
from pathlib import Path

import transformers
from transformers.trainer_utils import get_last_checkpoint


class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Truth(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, optimizer, **_):
        if state.is_world_process_zero:
            with open("truth", "a") as truth:
                print(state.global_step, file=truth)
            if state.global_step == 6 and restarts == 0:
                optimizer.param_groups[0]["fatal"] = Fatal()

    def on_step_begin(self, args, state, control, **_):
        while state.global_step == 8 and args.world_size == 2:  # until the job is scaled
            time.sleep(0.05)


restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
while restarts == 2 and not Path("mended").exists():
    time.sleep(0.05)
config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=13,
    gradient_accumulation_steps=2,
    save_steps=3,
    save_total_limit=2,
    disable_tqdm=True,
)
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 512
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Truth()]
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))

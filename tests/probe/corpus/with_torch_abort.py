"""A native thread aborts, as NCCL's watchdog does, and training must not go on."""

import ctypes
import resource
import time

import torch.distributed as dist

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
time.sleep(0.5)
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, libc.abort, None)
time.sleep(0.5)
print("trained on", flush=True)

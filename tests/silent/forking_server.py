"""Imports torch once, and forks the ranks of a job for each line of its input.

It answers with their pids, and then with their exit codes. In a rank, the fingerprints' clock says that each
step takes STEP_SECONDS, so that no test has to wait.
"""

import json
import os
import runpy
import sys
import traceback

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim  # noqa: F401

STEP_SECONDS = 0.25


def be_a_rank(job, environment):
    os.chdir(job["folder"])
    os.environ.update(environment)
    probe = sys.modules["_elasticboard_probe"].current
    steps, names = probe.progress.steps, type(probe.fingerprinter).__init__.__globals__
    names["monotonic"] = lambda: 1 + steps.count * STEP_SECONDS
    names["thread_time"] = lambda: 0.0
    sys.argv = job["argv"]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


for line in sys.stdin:
    job, pids = json.loads(line), []
    for environment in job["environments"]:
        pids.append(os.fork() or be_a_rank(job, environment))
    print(json.dumps(pids), flush=True)
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True)

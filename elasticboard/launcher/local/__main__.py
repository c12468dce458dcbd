"""The supervisor of a cluster on this machine."""

import os
import sys

import msgspec

from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.gpus import visible_gpus
from elasticboard.launcher.local.scheduler import LocalScheduler
from elasticboard.launcher.rendezvous import HostedRendezvous
from elasticboard.launcher.supervisor import Supervisor


def main() -> None:
    """Runs the cluster that stdin describes. An error at the start goes to the descriptor in argv."""
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=SupervisorConfig)
    plan, gpus = config.plan, visible_gpus(config.plan.env)
    with os.fdopen(int(sys.argv[1]), "w") as error_file:
        agents = plan.nodes + plan.spares
        if gpus and agents * plan.nproc_per_node > len(gpus):
            error_file.write(
                f"{agents} nodes of {plan.nproc_per_node} need {agents * plan.nproc_per_node} GPUs, "
                "and there "
                f"are {len(gpus)}. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
            )
            sys.exit(2)
    # Workers get an input that stays open and empty, so a forgotten breakpoint() waits and is reported.
    os.dup2(os.pipe()[0], 0)
    rendezvous = HostedRendezvous("127.0.0.1")
    scheduler = LocalScheduler(config, rendezvous.port, gpus)
    supervisor = Supervisor(config, scheduler, rendezvous, plan.node_range(len(gpus)))
    os._exit(supervisor.run())  # unloading torch takes longer than all the rest


if __name__ == "__main__":
    main()

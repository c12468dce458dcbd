"""The supervisor of a job on Slurm. It takes the job's folder and, as a batch job, its generation."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

from elasticboard.launcher.rendezvous import HostedRendezvous
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.launcher.slurm.commands import Slurm
from elasticboard.launcher.slurm.job import SUPERVISOR, SlurmJob
from elasticboard.launcher.slurm.scheduler import SlurmScheduler, has_ended
from elasticboard.launcher.slurm.submission import SlurmSubmission
from elasticboard.launcher.supervisor import INTERRUPTED_EXIT_CODE, Supervisor
from elasticboard.system.stderr import warn


def _queue_successor(job: SlurmJob, own_id: str, generation: int) -> bool:
    """Submits the supervisor that takes over when this one's batch job ends, and returns whether it could."""
    if generation >= job.config.plan.max_requeues:
        return False
    try:
        Slurm(job).submit(SUPERVISOR, f"--dependency=afterany:{own_id}", argument=str(generation + 1))
    except (Refused, Unreachable) as reason:
        warn(f"No supervisor will follow this one. {reason}")
        return False
    return True


def _end_job_without_successor(job: SlurmJob, own_id: str) -> None:
    """Ends the job if no supervisor will follow this one, as after `scancel --me`."""
    with contextlib.suppress(Refused, Unreachable):
        others = (other for other in Slurm(job).queue() if other.node == SUPERVISOR and other.id != own_id)
        if all(map(has_ended, others)):
            SlurmScheduler(job, own_id).close()
            SlurmSubmission(job).log_end("its supervisor's batch job was ended, and no other was queued")


def _publish_endpoint(job: SlurmJob, port: int) -> None:
    """Writes the address in place, since NFS may hide a rename from the nodes for a minute."""
    job.endpoint_file.write_text(f"{job.options.supervisor_address or socket.gethostname()}:{port}\n")


def main() -> None:
    job = SlurmJob.load(Path(sys.argv[1]))
    own_id = os.environ["SLURM_JOB_ID"] if sys.argv[2:] else ""
    has_successor = bool(own_id) and _queue_successor(job, own_id, int(sys.argv[2]))
    with contextlib.suppress(OSError):  # it holds no folder of the user's open, and imports nothing from one
        os.chdir(job.folder)
    rendezvous = HostedRendezvous()
    _publish_endpoint(job, rendezvous.port)
    supervisor = Supervisor(job.config, SlurmScheduler(job, own_id), rendezvous)
    if has_successor:
        signal.signal(signal.SIGUSR1, lambda *_: supervisor.hand_over())
    else:
        signal.signal(signal.SIGUSR1, lambda *_: supervisor.stop("its supervisor has reached its time limit"))
    code = supervisor.run()
    if own_id and code == INTERRUPTED_EXIT_CODE:
        _end_job_without_successor(job, own_id)
    os._exit(code)  # unloading torch takes longer than all the rest


if __name__ == "__main__":
    main()

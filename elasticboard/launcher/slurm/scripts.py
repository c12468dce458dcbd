"""The batch scripts. Whatever the user gives is quoted and stays text, except for the set-up lines."""

import re
import shlex
from collections.abc import Iterable

from elasticboard.launcher.agent_command import agent_command, training_flags
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.slurm.job import SlurmJob
from elasticboard.launcher.slurm.options import seconds_of, split_directive
from elasticboard.system.python import module_command

# A node's exit codes once it has left in good order, so that the supervisor learns why.
TIME_LIMIT_EXIT_CODE = 76
PREEMPTED_EXIT_CODE = 77
# The supervisor's signals to a node's shell.
LEAVE_SIGNAL = "USR2"
KILL_SIGNAL = "QUIT"
NOTICE_SHARE = 4  # at most one part in so many of a short time limit is given up for the last save
_ENDPOINT = "\0"  # stands for the rendezvous in the agent's command, until the words are quoted

_NODE = """\
#!/bin/bash
{directives}
#
# One node of an elasticboard job. The supervisor submits this script for each node, with the node's name.
export PET_BOARD_NODE="$1"
export ELASTICBOARD_RENDEZVOUS_FILE={endpoint_file}
cd {workdir} || exit
{setup}
{command} &
agent=$!

# Only the agent gets SIGTERM, and only once, so that the workers and their data loaders can save first.
leaving=
leave() {{ [ -n "$leaving" ] || {{ leaving=$1; kill -TERM "$agent"; }}; }}
trap 'leave {time_limit}' USR1  # the time limit is near
trap 'leave {preempted}' ALRM  # the job is about to be preempted
trap 'leave 0' {leave}  # the supervisor says so
trap 'kill -KILL "$agent"' {kill}  # the supervisor kills it, which scancel alone would do gently
trap 'leaving=${{leaving:-0}}' TERM  # Slurm has signalled every process itself

# When a preemption's grace time begins, Slurm signals only job steps. This one is there to hear that.
(srun --overlap sleep infinity; [ $? = 143 ] && sleep 1 && kill -ALRM $$) &> /dev/null &

until wait "$agent"; code=$?; ! kill -0 "$agent" 2> /dev/null; do :; done
exit "${{leaving:-$code}}"
"""

_SUPERVISOR = """\
#!/bin/bash
{directives}
#
# The supervisor of an elasticboard job. It hosts the rendezvous and submits the nodes.
exec {command} "$@"
"""

_STANDALONE = """\
#!/bin/bash
{directives}
#
# sbatch [--nodes=N] [--gpus-per-node=8] THIS_FILE [train.py [its arguments]]
#
# Submit it from a folder that all nodes share: the log goes to ./elasticboard-logs, where
# `elasticboard diagnose` and `elasticboard serve` find it from the login node.
# With MIN_NODES below the number of nodes, training goes on when a node other than the first fails.
[ $# -gt 0 ] || set -- {script}
{setup}
# This script runs on the job's first node, which hosts the rendezvous. Jobs there get different ports.
endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))"
# A requeued job keeps its number. It gets a new id here, so that no agent of its earlier run can join it.
job="${{SLURM_JOB_NAME//[^A-Za-z0-9_]/-}}-$SLURM_JOB_ID-$(date +%Y%m%d-%H%M%S)"

# --no-kill, --kill-on-bad-exit=0 and --wait=0 leave it to the agents to decide what a lost node means.
srun --no-kill --kill-on-bad-exit=0 --wait=0 {command} "$@" &
agents=$!

# Shortly before the time limit, the job saves and stops. It then goes back into the queue.
out_of_time=
trap 'out_of_time=1; {program} stop --job "$job"' USR1
trap : TERM  # Slurm signals the agents itself
until wait "$agents"; code=$?; ! kill -0 "$agents" 2> /dev/null; do :; done
if [ -n "$out_of_time" ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {max_requeues} ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def _directive(flag: str, value: str) -> str:
    """Returns one #SBATCH line. sbatch reads quotes and backslashes there, and expands nothing."""
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    separator = "=" if flag.startswith("--") else " "
    return f"#SBATCH {flag}{separator}{value}" if value else f"#SBATCH {flag}"


def _directives(flags: Iterable[tuple[str, str]]) -> str:
    return "\n".join(_directive(flag, value) for flag, value in flags)


def _warning_signal(job: SlurmJob) -> tuple[str, str]:
    """Returns the flag that has Slurm signal the script before its time limit, in time for a save."""
    plan, limit = job.config.plan, seconds_of(job.options.time)
    notice = round(plan.stop_grace + plan.save_grace)
    return "--signal", f"B:USR1@{min(notice, limit // NOTICE_SHARE if limit else notice, 65_535)}"


def _program(job: SlurmJob) -> str:
    return shlex.join(job.options.program or module_command("elasticboard"))


def _lines(words: Iterable[str]) -> str:
    return " \\\n    ".join(words)


def _setup(job: SlurmJob) -> str:
    return "".join(f"{line}\n" for line in job.options.setup)


def node_script(job: SlurmJob) -> str:
    """Returns the script that is submitted for each node."""
    plan = job.config.plan
    run, *words = agent_command(job.config, _ENDPOINT)
    flags = [shlex.quote(word) for word in words[: -1 - len(plan.args)]]
    flags[flags.index(shlex.quote(f"--rdzv-endpoint={_ENDPOINT}"))] = (
        '--rdzv-endpoint="$(< "$ELASTICBOARD_RENDEZVOUS_FILE")"'
    )
    # The supervisor submits a node again itself, which also works where Slurm's requeueing is turned off.
    ours = [("--nodes", "1"), ("--ntasks", "1"), ("--no-requeue", ""), _warning_signal(job)]
    return _NODE.format(
        directives=_directives([*ours, *job.options.node_flags()]),
        endpoint_file=shlex.quote(str(job.endpoint_file)),
        workdir=shlex.quote(job.workdir),
        setup=_setup(job),
        command=_lines([f"{_program(job)} {run}", *flags, shlex.join([plan.script, *plan.args])]),
        time_limit=TIME_LIMIT_EXIT_CODE,
        preempted=PREEMPTED_EXIT_CODE,
        leave=LEAVE_SIGNAL,
        kill=KILL_SIGNAL,
    )


def supervisor_script(job: SlurmJob) -> str:
    """Returns the script of a supervisor that is a batch job itself."""
    ours = [("--nodes", "1"), ("--ntasks", "1"), ("--no-requeue", ""), _warning_signal(job)]
    chosen = map(split_directive, job.options.supervisor_directives)
    return _SUPERVISOR.format(
        directives=_directives([*ours, *job.options.shared_flags(), *chosen]),
        command=shlex.join([*module_command("elasticboard.launcher.slurm"), str(job.folder)]),
    )


def standalone_script(job: SlurmJob, script: str) -> str:
    """Returns a script that runs all nodes in one allocation without a supervisor, to submit by hand."""
    plan, options = job.config.plan, job.options
    usual = training_flags(Plan(script=script))
    chosen = [word for word in training_flags(plan) if word not in usual or word.startswith("--max-restarts")]
    if plan.rdzv_conf:
        chosen.append(f"--rdzv-conf={plan.rdzv_conf}")
    words = [
        f"{_program(job)} run",
        f'--nnodes="${{MIN_NODES:-{plan.min_nodes or "$SLURM_JOB_NUM_NODES"}}}:$SLURM_JOB_NUM_NODES"',
        *(['--nproc-per-node="${SLURM_GPUS_ON_NODE:-1}"'] if plan.nproc_per_node == 1 else []),
        *map(shlex.quote, chosen),
        '--rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$job" --board-job="$job"',
    ]
    ours = [
        ("--job-name", " ".join(plan.job_name.split())),
        ("--nodes", str(plan.nodes)),
        ("--ntasks-per-node", "1"),
        ("--no-kill", ""),
        ("--requeue", ""),
        ("--open-mode", "append"),
        _warning_signal(job),
    ]
    # From 22.05 on, srun does not take this from the allocation.
    setup = f"export SRUN_CPUS_PER_TASK={options.cpus_per_node}\n" if options.cpus_per_node else ""
    return _STANDALONE.format(
        directives=_directives([*ours, *options.node_flags()]),
        script=shlex.join([script, *plan.args]),
        setup=setup + _setup(job),
        command=_lines(words),
        program=_program(job).replace("'", "'\\''"),
        max_requeues=plan.max_requeues,
    )

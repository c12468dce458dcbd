"""Starts one worker process, with its output relayed and from a warm spare if there is one."""

import subprocess

from agent_plugin.compat.torch_compat import Popen
from agent_plugin.output.client import OutputRelay
from agent_plugin.probe import contract
from agent_plugin.supervision.spares import Spares


def worker_starter(relay: OutputRelay, spares: Spares | None, cold: Popen) -> Popen:
    """Returns the function that starts a worker. `cold` is torch's own."""

    def start(
        args: tuple[str, ...], env: dict[str, str], stdout: int | None, stderr: int | None
    ) -> subprocess.Popen[bytes]:
        with relay.streams(env.get(contract.WORKER_VARIABLE, ""), stdout, stderr) as streams:
            settings = args, env | streams.env, streams.stdout, streams.stderr
            return (spares.take(*settings) if spares else None) or cold(*settings)

    return start

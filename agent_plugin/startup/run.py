"""Implements `elasticboard run`, which runs one node with torchrun's flags and exit codes."""

import argparse
import atexit
import contextlib
import os
import signal
import socket
import sys
import traceback
from functools import partial
from types import FrameType
from typing import NoReturn, get_args

import torch
from torch.distributed import run as torchrun
from torch.distributed.argparse_util import check_env, env
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters

from agent_plugin.compat import torch_compat
from agent_plugin.compat.required_names import Unsupported
from agent_plugin.membership import Membership, Policy, Standing, Vitals, this_agent
from agent_plugin.membership.connect import is_loopback
from agent_plugin.monitor import NodeMonitor
from agent_plugin.reporting.alerting import NodeAlerts
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.saving import SaveSettings
from agent_plugin.startup.environment import recorded, recorded_flags
from agent_plugin.startup.flags import (
    GPU_TIMING_HELP,
    NO_METRICS_HELP,
    NO_OUTPUT_HELP,
    ON_BAD_NODE_HELP,
    SAVE_TIMEOUT_HELP,
    STOP_ON_REPEAT_HELP,
    add_shared,
    disable_metrics,
    enable_gpu_timing,
    positive_seconds,
)
from agent_plugin.startup.identity import JobIdentity, launch_key, node_name, scheduled_name
from agent_plugin.startup.ports import parse_range
from agent_plugin.supervision.agent import BoardAgent, Departure, Node
from agent_plugin.supervision.commands import Commands
from agent_plugin.supervision.spares import Spares
from agent_plugin.supervision.worker_start import worker_starter
from elasticboard.alerts.flags import add_alert_flags, without_urls
from elasticboard.alerts.receivers import take_receivers
from elasticboard.events import (
    DEFAULT_SAVE_TIMEOUT,
    REPEAT_EXIT_CODE,
    NodeExited,
    NodeStarted,
    OnBadNode,
    OnHang,
)
from elasticboard.log import Log, Recorder, open_log
from elasticboard.system.reaper import Reaper
from elasticboard.system.stderr import warn


def _one_of(choices: tuple[str, ...], text: str) -> str:
    """Checks a value against its choices. argparse's own `choices` skips values from the environment."""
    if text not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return text


def _exit_code_flag(text: str) -> int:
    if not (text.isdecimal() and int(text) < 256):
        raise argparse.ArgumentTypeError(f"{text!r} is not an exit code from 0 to 255")
    return int(text)


def parser() -> argparse.ArgumentParser:
    flags = torchrun.get_args_parser()
    flags.prog, flags.description = "elasticboard run", "One node of a job. A drop-in for torchrun."
    ours = flags.add_argument_group("elasticboard")
    add = partial(ours.add_argument, action=env)
    add_shared(add)
    add_alert_flags(ours.add_argument)
    refuse = flags.error
    flags.error = lambda message: refuse(without_urls(message))  # type: ignore[method-assign]
    add(
        "--on-hang",
        type=partial(_one_of, get_args(OnHang)),
        metavar="{report,restart,fail}",
        default="report",
        help="what to do on a proven hang (default: report)",
    )
    add(
        "--on-bad-node",
        type=partial(_one_of, get_args(OnBadNode)),
        metavar="{exclude,report}",
        default="exclude",
        help=ON_BAD_NODE_HELP,
    )
    add("--stop-on-repeat", action=check_env, help=STOP_ON_REPEAT_HELP)
    add(
        "--save-timeout",
        type=positive_seconds,
        default=DEFAULT_SAVE_TIMEOUT,
        metavar="S",
        help=SAVE_TIMEOUT_HELP,
    )
    add("--warm-spares", action=check_env, help="keep the next workers waiting with torch imported")
    add("--gpu-timing", action=check_env, help=GPU_TIMING_HELP)
    add("--no-output", action=check_env, help=NO_OUTPUT_HELP)
    add("--no-metrics", action=check_env, help=NO_METRICS_HELP)
    add("--drain-on-sigterm", action=check_env, help="on SIGTERM, let a save finish, leave, and exit 0")
    add(
        "--drain-exit-code",
        type=_exit_code_flag,
        default=0,
        metavar="CODE",
        help="exit with this after a drain, so that a scheduler does not count the node as done (default: 0)",
    )
    add(
        "--final-exit-code",
        type=_exit_code_flag,
        default=1,
        metavar="CODE",
        help="exit with this when the whole job has failed or was stopped, so that a scheduler does not "
        "start it again (default: 1)",
    )
    add(
        "--port-range",
        type=parse_range,
        metavar="FIRST-LAST",
        help="the ports for this agent and its workers' store, besides the rendezvous's (default: any)",
    )
    add("--board-job", help=argparse.SUPPRESS)  # the embedded launcher's
    return flags


def parse(argv: list[str], flags: argparse.ArgumentParser | None = None) -> argparse.Namespace:
    """Parses the command line up to the script, and passes the rest on to the script.

    argparse must not see the script's arguments: it would take `--b` for the start of one of our flags.
    """
    flags, is_value = flags or parser(), False
    switches = [name for action in flags._actions if action.nargs == 0 for name in action.option_strings]
    for index, word in enumerate(argv):
        if not is_value and not word.startswith("-"):
            args = flags.parse_args(argv[: index + 1])
            args.training_script_args = argv[index + 1 + (argv[index + 1 : index + 2] == ["--"]) :]
            return args
        joined = "=" in word or (len(word) > 2 and not word.startswith("--"))
        is_value = not (is_value or joined or any(name.startswith(word) for name in switches))
    return flags.parse_args(argv)


class _Launch:
    """Sets the node up at the moment when torch, having checked the flags, asks for a rendezvous handler."""

    def __init__(self, args: argparse.Namespace, log: Log) -> None:
        self._args = args
        self._log = log
        # torch logs the rendezvous's settings, so it does not get to see this one.
        settings = args.rdzv_conf.split(",")
        self._password = [item for item in settings if item.strip().startswith("password=")]
        args.rdzv_conf = ",".join(item for item in settings if item not in self._password)
        self._receivers = take_receivers(args.alert, args.training_script)
        args.alert = None  # torch gets these arguments too
        self.alerts: NodeAlerts | None = None
        self.node: Node | None = None
        self.identity: JobIdentity | None = None

    def handler(self, params: RendezvousParameters) -> Membership:
        args = self._args
        params.config.update(("password", item.partition("=")[2].strip()) for item in self._password)
        script = args.training_script
        stem = script if args.module else os.path.splitext(os.path.basename(script))[0]
        name = args.board_name or scheduled_name() or stem
        host, _, port = params.endpoint.rpartition(":")
        host = socket.gethostname() if is_loopback(host) else host
        launch = launch_key(params.backend, params.run_id, host, port, params.max_nodes, name)
        recorder = Recorder(self._log, args.board_node or node_name(launch))
        monitor = NodeMonitor(recorder)
        os.environ.update(monitor.environment())
        nproc = torchrun.determine_local_world_size(args.nproc_per_node)
        monitor.will_run(nproc)
        warm = args.warm_spares and not (
            args.no_python or args.run_path or getattr(args, "numa_binding", None)
        )
        spares = Spares(os.getenv("PYTHON_EXEC", sys.executable), nproc) if warm else None
        monitor.keep_output(not args.no_output)
        starter = partial(worker_starter, monitor.output, spares)
        if (spares or monitor.output.is_running) and not torch_compat.start_workers_with(starter):
            spares = None
        chosen_grace = (
            getattr(args, "shutdown_timeout", None) is not None
            or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
        )
        reporter = Reporter(recorder, monitor, args.on_hang)
        self.node = Node(
            recorder,
            monitor,
            reporter,
            Reaper(monitor.folder),
            spares,
            chosen_grace,
            SaveSettings(args.save_timeout),
        )
        self.identity = JobIdentity(recorder, name, launch, args.board_job)
        min_nodes = params.max_nodes if params.backend == "static" else params.min_nodes
        recorder.emit(
            NodeStarted(
                name=name,
                host=socket.gethostname(),
                pid=os.getpid(),
                script=script,
                backend=params.backend,
                endpoint=params.endpoint.rpartition("@")[2],
                min_nodes=min_nodes,
                max_nodes=params.max_nodes,
                nproc=nproc,
                max_restarts=args.max_restarts,
                on_hang=args.on_hang,
                hang_timeout=args.hang_timeout,
                torch=str(torch.__version__),
                env=recorded(os.environ),
                flags=recorded_flags(args),
            )
        )
        if self._receivers:
            self.alerts = NodeAlerts(
                recorder, reporter, self._receivers, args.board_url, lambda: reporter.speaks
            )
        Commands(self.node)
        self._handle_signals(self.node)
        is_scheduled = "queue_timeout" in params.config
        policy = Policy(min_nodes, args.on_bad_node == "exclude", args.stop_on_repeat, is_scheduled)
        standing = Standing(this_agent(recorder.node), policy, monitor.faults, recorder)
        vitals = Vitals(lambda: monitor.completed)
        return Membership(
            params, args.max_restarts, recorder, self.identity, vitals, standing, args.port_range
        )

    def _handle_signals(self, node: Node) -> None:
        """Installs signal handlers at once. torch does so only when the first workers start."""

        def handle(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGTERM and self._args.drain_on_sigterm and not node.drained:
                node.drained = True
            else:
                sigval = signal.Signals(number)
                raise SignalException(f"Process {os.getpid()} got signal: {sigval}", sigval=sigval)

        if self._args.drain_on_sigterm:  # otherwise torch's own does the same
            torch_compat.handle_signals_with(handle)
        for word in getattr(self._args, "signals_to_handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT").split(","):
            with contextlib.suppress(KeyError, OSError):
                signal.signal(signal.Signals[word.strip()], handle)

    def agent(self, **options: object) -> BoardAgent:
        assert self.node
        return BoardAgent(self.node, **options)  # type: ignore[arg-type]


def _run(args: argparse.Namespace, launch: _Launch) -> NodeExited:
    @record  # writes $TORCHELASTIC_ERROR_FILE, as torchrun does
    def run() -> None:
        try:
            torchrun.run(args)
        except Departure:
            if launch.node and launch.node.end and launch.node.end.outcome == "failed":
                raise Departure(launch.node.end.cause) from None

    try:
        run()
    except ChildFailedError as error:
        with contextlib.suppress(OSError):
            print(f"{type(error).__module__}.ChildFailedError: {error}", file=sys.stderr)
    except Departure:
        pass
    except SignalException as error:
        warn(f"Stopped by {error.sigval.name}.")
        return NodeExited("left", error.sigval.name)
    except Unsupported as error:
        warn(str(error))
        return NodeExited("error", str(error))
    except (RendezvousError, ValueError, OSError, AssertionError) as error:
        warn(f"{type(error).__name__}: {error}")
        return NodeExited("error", str(error))
    except Exception as error:
        traceback.print_exc()
        return NodeExited("error", f"{type(error).__name__}: {error}")
    if launch.node and launch.node.end:
        return NodeExited(launch.node.end.outcome)
    return NodeExited("left", "drained" if launch.node and launch.node.drained else "stopped")


def _last_words(node: Node, exited: NodeExited, alerts: NodeAlerts | None) -> None:
    node.monitor.profiles.finish()
    if node.end and not node.cut_off:
        node.recorder.emit(node.end)
    node.recorder.emit(exited)
    if node.reporter.verdict:
        warn(f"ERROR {node.reporter.verdict}")
    elif node.end and node.end.outcome == "failed":
        warn(f"The job failed. {node.end.cause}")
    if node.end and node.end.repeated:
        warn(f"The same error came twice at one step, so --stop-on-repeat exits with {REPEAT_EXIT_CODE}.")
    if node.spares:
        node.spares.close()
    if node.agent:
        node.agent.membership.vitals.close()
    if alerts:
        alerts.close(end_is_agreed=bool(node.end and not node.cut_off))
    node.recorder.close()
    node.monitor.close()
    node.reaper.close()


def _exit_code(args: argparse.Namespace, node: Node | None, exited: NodeExited) -> int:
    if node and node.end and node.end.repeated:
        return REPEAT_EXIT_CODE
    if exited.reason == "succeeded":
        return 0
    if node and node.drained and exited.reason == "left":
        return int(args.drain_exit_code)
    if node and exited.reason in ("failed", "stopped") and not node.cut_off:
        return int(args.final_exit_code)
    return 1


def main(argv: list[str]) -> NoReturn:
    args = parse(argv)
    if args.gpu_timing:
        enable_gpu_timing()
    if args.no_metrics:
        disable_metrics()
    launch = _Launch(args, open_log(args.board_log))
    torch_compat.launch_with(launch.agent, launch.handler)
    exited = _run(args, launch)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)  # what is left is bounded, and worth finishing
    if launch.node and launch.identity:
        launch.identity.give_up()
        _last_words(launch.node, exited, launch.alerts)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # full, or closed
            stream.flush()
    # Threads may be stuck in a store or a mount that never answers; a normal exit would abort on them.
    os._exit(_exit_code(args, launch.node, exited))

"""Lists everything that the probe patches in a worker. `ELASTICBOARD_PROBE_OFF=NAME,NAME` omits patches.

docs/probe.md has the same table, and a test compares the two.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from . import frameworks, torch_compat
from .measuring.script_values import IN_SCRIPT
from .torch_compat import C10D

if TYPE_CHECKING:
    from .probe import Probe

Apply = Callable[["Probe", ModuleType], object]


class Patch(NamedTuple):
    name: str
    changes: str
    gives: str
    # By their moment: "start" of any Python below a worker, becoming a "rank", the "init" of a process
    # group, or the import of the module with that name.
    parts: dict[str, Apply]
    measures: bool = False  # `--no-metrics` leaves it out


def _lightning(probe: "Probe", module: ModuleType) -> None:
    frameworks.watch_lightning(module, probe.progress.steps, probe.channel)


PATCHES = (
    Patch(
        "thread",
        "Starts a thread that `threading` does not list",
        "Progress, stacks and recorded collectives",
        {"rank": lambda probe, _: probe.start_thread()},
    ),
    Patch(
        "fork_warning",
        "From Python 3.12 on, filters the warning on a fork with threads if the probe's is the only one",
        "The same output as without the thread",
        {"rank": lambda probe, _: probe.mute_fork_warning()},
    ),
    Patch(
        "imports",
        "Adds a finder to `sys.meta_path`",
        "The moment for each patch of torch or of a framework",
        {"start": lambda probe, _: probe.after_import.install()},
    ),
    Patch(
        "audit",
        "Adds an audit hook",
        "Uncaught exceptions, signals to itself; renamed, copied, deleted and hand-written checkpoints",
        {"rank": lambda probe, _: sys.addaudithook(probe.audit_hook())},
    ),
    Patch(
        "exits",
        "Wraps `sys.exit`, `exit`, `quit` and `os._exit`",
        "The line of an early exit",
        {"rank": lambda probe, _: probe.endings.watch_exits()},
    ),
    Patch(
        "printed_errors",
        "Wraps `traceback.print_exception`",
        "Exceptions that were caught and printed",
        {"traceback": lambda probe, module: probe.progress.watch_printed_errors(module)},
    ),
    Patch(
        "thread_errors",
        "Wraps each thread's call of `threading.excepthook`, and `Future.set_exception`",
        "Exceptions that ended a thread, or a task of a pool",
        {
            "threading": lambda probe, module: probe.progress.thread_failures.watch_threads(module),
            "concurrent.futures._base": lambda probe, module: probe.progress.thread_failures.watch_futures(
                module
            ),
        },
    ),
    Patch(
        "stack_signal",
        "Handles SIGRTMIN+9 until the script does, ignores it while Python ends, "
        "and wraps `signal.signal` to know when",
        "Stacks while the GIL is held, and of child processes",
        {"start": lambda probe, _: probe.stack_requests.patch(probe.channel)},
    ),
    Patch(
        "crash_stacks",
        "Enables `faulthandler`, and wraps its `enable`, `disable` and `is_enabled`, and `signal.signal`",
        "The line of a segfault or abort",
        {"start": lambda probe, _: probe.crash_report.patch()},
    ),
    Patch(
        "gloo_abort",
        "Handles SIGABRT while all groups use gloo, and holds gloo's own thread for up to 6 s",
        "The collectives of a rank that gloo aborts",
        {"start": lambda probe, _: probe.hold_gloo_aborts()},
    ),
    Patch(
        "groups",
        "Wraps `init_process_group`, `destroy_process_group` and the creation of groups",
        "Ranks, groups and everything from the Flight Recorder",
        {C10D: lambda probe, module: probe.progress.watch_groups(module)},
    ),
    Patch(
        "recorder_size",
        "Before torch 2.13, sets `TORCH_FR_BUFFER_SIZE=2000` in `init_process_group` unless a size is set",
        "A Flight Recorder where it is off by default",
        {"init": lambda *_: torch_compat.switch_recorder_on()},
    ),
    Patch(
        "transfers",
        "Wraps `ProcessGroup.send`, `recv` and `recv_anysource`",
        "Counts of sends and receives, which gloo does not record",
        {C10D: lambda probe, module: probe.progress.watch_transfers(module)},
    ),
    Patch(
        "forwards",
        "Wraps `Reducer.prepare_for_backward`",
        "DDP forward passes that lack their backward",
        {C10D: lambda probe, module: probe.progress.watch_forwards(module)},
    ),
    Patch(
        "backwards",
        "Wraps `torch.autograd.graph._engine_run_backward`",
        "The count of backward passes, and the script's line for collectives from autograd's thread",
        {"torch.autograd": lambda probe, module: probe.progress.backward_passes.watch(module)},
    ),
    Patch(
        "cuda_graphs",
        "Wraps `CUDAGraph.replay`, `capture_begin` and `capture_end`",
        "Replays as progress, and no reading of the recorder's entries during a capture",
        {"torch.cuda.graphs": lambda probe, module: probe.progress.graphs.watch(module)},
    ),
    Patch(
        "steps",
        "Registers a global optimizer hook, and wraps `GradScaler.step` and DCP's `_init_optim_state`",
        "Steps, and those that were skipped",
        {
            "torch.optim.optimizer": lambda probe, module: probe.progress.steps.watch_optimizers(module),
            torch_compat.DCP_STATE_DICT: lambda probe, module: probe.progress.steps.watch_dummy_steps(module),
            "torch.amp.grad_scaler": lambda probe, module: probe.progress.steps.watch_grad_scaler(module),
        },
    ),
    Patch(
        "metrics",
        "Reads scalars at each backward pass and step, and on a GPU copies them to pinned memory",
        "Loss, learning rate, step time, memory and `eb.log`. Every other measurement needs this one",
        {
            "start": lambda probe, _: probe.curves.attach(),
            IN_SCRIPT: lambda probe, module: probe.script_values.attach(module),
        },
        measures=True,
    ),
    Patch(
        "clipping",
        "Wraps `clip_grads_with_norm_`, which `clip_grad_norm_` calls, and FSDP's `clip_grad_norm_`",
        "The gradient norm",
        {
            torch_compat.CLIP_GRAD: lambda probe, module: probe.curves.watch_clipping(module),
            torch_compat.FSDP: lambda probe, module: probe.curves.watch_fsdp_clipping(module),
        },
        measures=True,
    ),
    Patch(
        "fingerprints",
        "Wraps DDP's `_ddp_init_helper` and `_pre_forward`, FSDP's `_root_pre_forward`, "
        "`ReduceLROnPlateau.step` and `ModelAverager.__init__`, and hooks the gradient of one parameter",
        "Fingerprints of weights and batches, which show [silent faults](silent-faults.md)",
        {
            "start": lambda probe, _: probe.fingerprinter.attach(),
            torch_compat.DDP_MODULE: lambda probe, module: probe.fingerprinter.watch_ddp(module),
            torch_compat.FSDP_STATE: lambda probe, module: probe.fingerprinter.watch_fsdp(module),
            torch_compat.FSDP: lambda probe, module: probe.fingerprinter.watch_fsdp1(module),
            torch_compat.AVERAGERS: lambda probe, module: probe.fingerprinter.watch_averagers(module),
            "torch.optim.lr_scheduler": lambda probe, module: probe.fingerprinter.watch_plateau(module),
        },
        measures=True,
    ),
    Patch(
        "phases",
        "What [Timed steps](#timed-steps) lists",
        "Where a step's time goes, and the line of a slow-down",
        {
            "start": lambda probe, _: probe.phases.attach(),
            "torch.utils.data.dataloader": lambda probe, module: probe.timer.watch_loaders(module),
            C10D: lambda probe, module: probe.timer.watch_waits(module),
            "torch.nn.parallel.distributed": lambda probe, module: probe.timer.watch_buffer_broadcasts(
                module
            ),
            "torch.optim.optimizer": lambda probe, module: probe.timer.watch_optimizers(module),
        },
        measures=True,
    ),
    Patch(
        "evaluation",
        "Wraps `nn.Module.eval`",
        "The time spent on evaluation",
        {"torch.nn.modules.module": lambda probe, module: probe.progress.steps.watch_evaluation(module)},
    ),
    Patch(
        "torch_save",
        "Wraps `torch.save` and `torch.load`",
        "Checkpoints",
        {"torch.serialization": lambda probe, module: probe.checkpoints.watch_serialization(module)},
    ),
    Patch(
        "dcp",
        "Wraps the saves and loads of `torch.distributed.checkpoint`",
        "Distributed checkpoints",
        {
            torch_compat.DCP_SAVER: lambda probe, module: probe.checkpoints.watch_dcp_saver(module),
            torch_compat.DCP_LOADER: lambda probe, module: probe.checkpoints.watch_dcp_loader(module),
        },
    ),
    Patch(
        "safetensors",
        "Wraps `safetensors.torch.save_file` and `load_file`",
        "Checkpoints in that format",
        {"safetensors.torch": lambda probe, module: probe.checkpoints.watch_safetensors(module)},
    ),
    Patch(
        "transformers",
        "Wraps three methods of `CallbackHandler`, and `Trainer._save_checkpoint`",
        "The Trainer's own step, and when its checkpoint folder is complete",
        {
            frameworks.TRAINER_CALLBACKS: lambda probe, module: frameworks.watch_trainer_steps(
                module, probe.progress.steps, probe.channel
            ),
            frameworks.TRAINER: lambda probe, module: frameworks.watch_trainer_saves(
                module, probe.checkpoints, probe.channel
            ),
        },
    ),
    Patch(
        "lightning",
        "Wraps Lightning's `_call_callback_hooks`",
        "Lightning's own step",
        dict.fromkeys(frameworks.LIGHTNING, _lightning),
    ),
    Patch(
        "on_save",
        "Once the script calls `eb.on_save`, what [Saves](#saves) lists",
        "Saves that are made just in time",
        {"start": lambda probe, _: probe.allow_saves()},
    ),
    Patch(
        "holders",
        "Once a rank's memory is seen to grow, counts the items in the script's containers after two steps",
        "The variable and the line of a leak",
        {},
    ),
    Patch(
        "profiler",
        "Wraps `torch.profiler.profile.start` and `stop`; while a profile is recorded, what "
        "[Profiling](profiling.md#what-it-does-to-the-job) lists",
        "Profiles on request that give way to the script's own",
        {"torch.profiler": lambda probe, module: probe.profiler.watch_script(module)},
    ),
    Patch(
        "dynamo",
        "Adds the probe to the folders that `torch.compile` skips",
        "Compiled code that does not trace the probe",
        {torch_compat.DYNAMO: lambda _, module: torch_compat.hide_from_dynamo(module)},
    ),
    Patch(
        "lazy_inductor",
        "Replaces `torch.__getattr__` while the recorder is read",
        "A reading that does not import Inductor, which takes 1 s and 70 MB",
        {"start": lambda *_: torch_compat.keep_inductor_lazy()},
    ),
    Patch(
        "output",
        "Sends stdout and stderr through the node's relay where the agent has not. Wraps `run_script_path`, "
        "and if they were files, `os.fsync` and `os.fdatasync`",
        "[Whole logs](output.md) under `watch` and `--run-path`, and an `fsync` of stdout that still works",
        {
            "start": lambda probe, _: probe.output.enable(),
            "torch.distributed.run": lambda probe, module: probe.watch_run_path(module),
        },
    ),
    Patch(
        "launcher",
        "Under `watch`, wraps `os.waitpid`, `os.kill`, `os.killpg` and the entry of `mp.spawn`",
        "Ranks' exit codes, who signalled them, and spawned ranks",
        {
            "start": lambda probe, _: probe.watch_launcher(),
            torch_compat.SPAWN: lambda probe, module: probe.watch_spawn(module),
        },
    ),
)

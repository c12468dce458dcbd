"""The right answer for each scenario (model-labelled). The product never sees this file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from elasticboard.events import Finding

Worst = Literal["info", "warning"]


def verdict(findings: list[Finding]) -> Finding | None:
    """Picks the finding that is judged: the first above `info`."""
    return next((finding for finding in findings if finding.severity != "info"), None)


def false_alarm(ever: Iterable[Finding], at_end: list[Finding], worst: Worst) -> str:
    """Returns what a healthy job should not have had, or nothing.

    That is a finding graver than `worst` at any moment, or one above `info` that is still active at the end.
    """
    forbidden = ("error", "warning") if worst == "info" else ("error",)
    for finding in ever:
        if finding.severity in forbidden:
            return f"{finding.severity}: {finding.summary}"
    left = verdict([finding for finding in at_end if finding.active])
    return f"active at the end: {left.summary}" if left else ""


@dataclass(frozen=True)
class Answer:
    family: Literal["hang", "crash", "silent", "recovers", "healthy"]
    kind: str = ""
    culprits: tuple[int, ...] = ()
    line: str = ""  # a part of the source line that must be named
    says: str = ""  # a part of the verdict's text
    worst: Worst = "warning"  # the gravest finding that a healthy job may have at any moment
    escalates: bool = False  # the hang's first error is judged, and not the warning before it

    @property
    def state(self) -> str:
        """The state in which the job must end up."""
        return {"crash": "failed", "hang": "hung"}.get(self.family, "succeeded")

    def is_judged(self, finding: Finding) -> bool:
        """Whether a finding can be the verdict on a hang. The first that can is the one that counts."""
        severities = ("error",) if self.escalates else ("error", "warning")
        return finding.blocking and finding.severity in severities

    def complaint(self, finding: Finding | None) -> str:
        """What is wrong with the verdict, or nothing."""
        if finding is None:
            return "no finding"
        if (finding.kind, tuple(finding.culprits)) != (self.kind, self.culprits):
            return f"{finding.kind} naming {finding.culprits}"
        places = [at for at in finding.locations if not self.culprits or set(at.ranks) & set(self.culprits)]
        if self.line and not any(self.line in at.source for at in places):
            return f"lines {[at.source for at in places]}"
        return "" if self.says in str(finding) else f"does not say {self.says!r}"


HEALTHY = Answer("healthy")
QUIET = Answer("healthy", worst="info")
ANSWERS = {
    "nan_skip": Answer("hang", "collective_mismatch", (1,), "continue", "50 forward passes"),
    "nan_skip_two_ranks": Answer("hang", "collective_mismatch", (1,), "dist.barrier()"),
    "rank0_only_reduce": Answer(
        "hang", "collective_mismatch", (0,), "dist.all_reduce(total)", "if rank == 0"
    ),
    "rank0_only_reduce_two_ranks": Answer("hang", "collective_mismatch", (0,), "dist.all_reduce(total)"),
    "hidden_exception": Answer("hang", "collective_mismatch", (1,), "cross_entropy", "IndexError"),
    "new_group_members_only": Answer("hang", "group_mismatch", (0,), "monitor = dist.new_group"),
    "send_ring": Answer("hang", "wait_cycle", (), "dist.send("),
    "send_ring_two_ranks": Answer("hang", "wait_cycle", (), "dist.send("),
    "crossed_groups": Answer("hang", "wait_cycle", (3,), "dist.all_reduce("),
    "subgroup_mismatch": Answer("hang", "collective_mismatch", (3,), "dist.broadcast("),
    "fsdp_rank0_state_dict": Answer("hang", "collective_mismatch", (0,), "full_tensor()"),
    "dtype_mismatch": Answer("crash", "collective_mismatch", (1,), "dist.all_reduce(totals)", "float64"),
    "shape_mismatch": Answer("crash", "collective_mismatch", (1,), "dist.all_gather(", "[24, 1]"),
    "unguarded_extra_call": Answer("hang", "collective_mismatch", (1,), "dist.broadcast("),
    "hidden_wait_extra_call": Answer("hang", "collective_mismatch", (1,), "dist.broadcast("),
    "shared_group": Answer("hang", "shared_group", (), "dist.", "thread"),
    "dataloader_lock": Answer("hang", "missing_rank", (1,), "with cache_lock", "DataLoader"),
    "gil_held": Answer("hang", "missing_rank", (2,), "value = base", "holds the GIL"),
    "forgotten_breakpoint": Answer("hang", "missing_rank", (1,), "loss = model(batch)", "debugger"),
    "asks_for_input": Answer("hang", "missing_rank", (0,), "input(", "keyboard"),
    "blocked_read": Answer("hang", "missing_rank", (2,), ".recv(1024)", "I/O"),
    "stopped_rank": Answer("hang", "missing_rank", (1,), "SIGSTOP", "is stopped"),
    "pipeline_stage_blocked": Answer("hang", "missing_rank", (1,), "reported.wait()"),
    "collective_timeout": Answer("crash", "missing_rank", (1,), "cache_lock.acquire()", "timed out"),
    "prefetch_thread_died": Answer("hang", "missing_rank", (1,), "float(record)", "ValueError"),
    "hidden_wait_sleeper": Answer("hang", "missing_rank", (1,), "time.sleep(3600)"),
    "logger_child": Answer("hang", "hang_timeout", (0,), "synced.wait()", escalates=True),
    "livelock": Answer("hang", "livelock", says="livelock.py:"),
    "stale_lock": Answer("hang", "all_polling", says="os.path.exists(lock_file)"),
    "exit_blocked": Answer("hang", "exit_blocked", (0,), "metrics.get()", "uploader"),
    "stale_world_size": Answer("hang", "world_size_mismatch", (), "init_process_group", "world_size=4"),
    "local_rank_as_rank": Answer("hang", "rank_mismatch", (2, 3), "init_process_group"),
    "own_master_port": Answer("hang", "unserved_address", (), "init_process_group", "12355"),
    "segfault": Answer("crash", "worker_crashed", (1,), "ctypes.string_at", "SIGSEGV"),
    "memory_leak": Answer("crash", "worker_killed", (2,), "", "Its memory grew"),
    "early_exit": Answer("crash", "rank_exited", (0,), "sys.exit(0)"),
    "passing_error": Answer("recovers", "worker_exception", (1,), "raise OSError"),
    "restart_loop": Answer("crash", "worker_exception", (1,), "float(record)", "Restart loop: 3 rounds"),
    "checkpoint_read_race": Answer("crash", "checkpoint_race", (1, 2), "torch.load(path)", "rank 0"),
    "truncated_checkpoint": Answer(
        "crash", "checkpoint_truncated", (0,), "torch.load(path)", "budget is spent"
    ),
    "everyone_saves": Answer("silent", "checkpoint_conflict", (), "torch.save("),
    "resumes_differently": Answer("silent", "checkpoint_disagreement", (2,), "torch.load(", "step-100.pt"),
    "never_resumes": Answer("silent", "checkpoint_ignored", (), "torch.save("),
    "straggler": Answer("silent", "straggler", (2,), "time.sleep(0.5)"),
    "slow_in_turns": Answer("silent", "slowdown", (), "time.sleep(0.15)", "take turns"),
    "slower_and_slower": Answer("silent", "slowdown", (), "statistics.median(history)", "slower and slower"),
    "ddp_bypassed": Answer("silent", "no_gradient_sync", (), "loss.backward()", "have drifted apart"),
    "nan_trains_on": Answer("silent", "not_finite", (2,), "loss.backward()", "step-40.pt (step 40)"),
    "unfrozen_after_wrap": Answer("silent", "replicas_drift", says=": backbone.weight, backbone.bias."),
    "plateau_on_own_loss": Answer("silent", "learning_rates_differ", (1,), "plateau.step("),
    "unsplit_stream": Answer("silent", "same_batches", (), "model(batch)"),
    "resume_loads_nothing": Answer("silent", "loss_jumped", (), "torch.load(path)"),
    "node_disappears": Answer("recovers", "node_lost", (0,), says="No restart is spent"),
    "node_freezes": Answer("recovers", "node_lost", (0,), says="no heartbeat"),
    "fails_after_peers_finish": Answer("crash", "worker_exception", (2,), "raise PermissionError"),
    "stale_size_after_rescale": Answer(
        "hang", "world_size_mismatch", (), "init_process_group", "the old one"
    ),
    "checkpoint_name_race": Answer("hang", "collective_mismatch", (2,), "broadcast_object_list", "-v1.ckpt"),
    "late_master": Answer("recovers", "master_not_up", says="127.0.0.1"),
    "healthy_join": HEALTHY,
    "healthy_long_eval": HEALTHY,
    "healthy_long_startup": HEALTHY,
    "healthy_slow_checkpoint": HEALTHY,
    "healthy_accumulation": HEALTHY,
    "healthy_async": HEALTHY,
    "healthy_compile": HEALTHY,
    "healthy_fsdp": HEALTHY,
    "healthy_pipeline": HEALTHY,
    "healthy_saturated": HEALTHY,
    "healthy_slow_upload": QUIET,
    "healthy_local_sgd": QUIET,
    "healthy_uneven_rollouts": HEALTHY,
    "healthy_pipeline_bubbles": HEALTHY,
    "healthy_gathered_eval": QUIET,
}

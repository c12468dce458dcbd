"""Small real training scripts, healthy and faulty, for the demo, the tests and the benchmarks.

Each is a plain script that knows nothing of elasticboard. The right answers are kept in
benchmarks/answers.py, out of the product's sight.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scenario:
    script: str
    title: str
    nodes: int = 3
    nproc: int = 1
    max_restarts: int = 0
    elastic: bool = False
    master_delay: float = 0.0  # seconds
    hang_timeout: float | None = None  # seconds; None: the default

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.script}.py")


_ONE_SCRIPT_EACH = (
    Scenario("train", "Healthy elastic training with checkpoints", max_restarts=10, elastic=True),
    # Deadlocks
    Scenario("nan_skip", "One rank skips backward on a NaN batch"),
    Scenario("rank0_only_reduce", "Only rank 0 calls a helper with an all_reduce in it"),
    Scenario("hidden_exception", "A barrier in `finally` hides an exception", nodes=1, nproc=3),
    Scenario("new_group_members_only", "Only its members call new_group"),
    Scenario("send_ring", "Every rank sends before it receives"),
    Scenario("crossed_groups", "One rank uses two groups in the other order", nodes=2, nproc=2),
    Scenario("subgroup_mismatch", "An extra broadcast in a group of two", nodes=2, nproc=2),
    Scenario("fsdp_rank0_state_dict", "FSDP weights are gathered on rank 0 alone"),
    Scenario("dtype_mismatch", "One rank reduces float64, the others float32"),
    Scenario("shape_mismatch", "One rank gathers a longer tensor", nodes=1, nproc=3),
    Scenario("unguarded_extra_call", "One of two ranks broadcasts, because of its data", nodes=2),
    Scenario("hidden_wait_extra_call", "An extra call among collectives that are waited for later"),
    Scenario("shared_group", "A background thread uses the training loop's group"),
    # A rank that never arrives
    Scenario("dataloader_lock", "A DataLoader worker is forked with a lock held"),
    Scenario("gil_held", "One call holds the GIL for hours"),
    Scenario("forgotten_breakpoint", "A forgotten breakpoint()", nodes=1, nproc=3),
    Scenario("asks_for_input", "Rank 0 waits for the keyboard", nodes=1, nproc=2),
    Scenario("blocked_read", "A server never answers one rank"),
    Scenario("stopped_rank", "One worker is suspended", nodes=2),
    Scenario("pipeline_stage_blocked", "The middle stage of a pipeline waits for ever"),
    Scenario("collective_timeout", "A rank takes a lock twice, and the others time out", nodes=2),
    Scenario("prefetch_thread_died", "One rank's prefetch thread dies"),
    Scenario("hidden_wait_sleeper", "One rank sleeps, and the others' wait does not look like one"),
    Scenario("logger_child", "A stuck rank's logger goes on working", nodes=2, hang_timeout=8),
    # Nobody waits for another rank
    Scenario("livelock", "Collectives go on, and no step is made", nodes=2),
    Scenario("stale_lock", "Every rank polls for a lock file to go", nodes=2),
    Scenario("exit_blocked", "A thread keeps rank 0 from exiting", nodes=1, nproc=2),
    # Start-up
    Scenario("stale_world_size", "The script has its own idea of the world size", nodes=2),
    Scenario("local_rank_as_rank", "LOCAL_RANK is passed as the rank", nodes=2, nproc=2),
    Scenario("own_master_port", "The script sets a MASTER_PORT that nobody serves", nodes=1, nproc=2),
    # Crashes
    Scenario("segfault", "A decoder segfaults"),
    Scenario("memory_leak", "One rank's memory grows until it is killed"),
    Scenario("early_exit", "Rank 0 alone decides to stop early"),
    Scenario("passing_error", "A passing storage error, cured by a restart", nodes=2, max_restarts=2),
    Scenario("restart_loop", "A bad record fails every restart", max_restarts=2),
    # Checkpoints
    Scenario("checkpoint_read_race", "A checkpoint is loaded while it is written", nodes=1, nproc=3),
    Scenario(
        "truncated_checkpoint", "A save is cut short, and no restart can load it", nodes=2, max_restarts=2
    ),
    Scenario("everyone_saves", "Every rank writes the same file", nodes=2),
    Scenario("resumes_differently", "One rank resumes from an older checkpoint"),
    Scenario("never_resumes", "A restart ignores the checkpoints", nodes=2, max_restarts=1),
    # Silent trouble
    Scenario("straggler", "One rank's input is slow"),
    Scenario("slow_in_turns", "The slow rank changes from step to step"),
    Scenario("slower_and_slower", "A list that grows makes each step slower", nodes=2),
    Scenario("ddp_bypassed", "Calling model.module stops the gradient sync", nodes=2),
    Scenario("nan_trains_on", "One rank's NaN spreads, and training goes on"),
    Scenario("unfrozen_after_wrap", "Layers are unfrozen after the DDP wrap, and drift apart", nodes=2),
    Scenario("plateau_on_own_loss", "One rank lowers its learning rate alone", nodes=1, nproc=3),
    Scenario("unsplit_stream", "Every rank trains on the same batches", nodes=2),
    Scenario(
        "resume_loads_nothing", "A resume loads no weights, and the loss jumps", nodes=2, max_restarts=1
    ),
    # Classic incidents of elastic training
    Scenario("node_disappears", "Rank 0's node loses power", elastic=True),
    Scenario("node_freezes", "Rank 0's node freezes", elastic=True),
    Scenario("fails_after_peers_finish", "One node fails when the others are done"),
    Scenario("stale_size_after_rescale", "The script keeps the old world size", elastic=True),
    Scenario("checkpoint_name_race", "Ranks look for a checkpoint separately, and diverge"),
    # Healthy, but easy to mistake
    Scenario("healthy_join", "Healthy: uneven inputs with Join"),
    Scenario("healthy_long_eval", "Healthy: a long evaluation on every rank", nodes=2),
    Scenario("healthy_long_startup", "Healthy: a slow and uneven start", nodes=2),
    Scenario("healthy_slow_checkpoint", "Healthy: a slow save while the others wait"),
    Scenario("healthy_accumulation", "Healthy: gradient accumulation, and evaluation on rank 0", nodes=2),
    Scenario("healthy_async", "Healthy: a collective that stays pending", nodes=2),
    Scenario("healthy_compile", "Healthy: torch.compile", nodes=1, nproc=2),
    Scenario("healthy_fsdp", "Healthy: FSDP with asynchronous saves", nodes=2),
    Scenario("healthy_pipeline", "Healthy: a three-stage pipeline"),
    Scenario("healthy_saturated", "Healthy: more work than cores", nodes=2, nproc=2),
    Scenario("healthy_slow_upload", "Healthy: a slow upload while the others wait", nodes=2),
    Scenario("healthy_local_sgd", "Healthy: local steps, and weights averaged now and then", nodes=2),
    Scenario("healthy_uneven_rollouts", "Healthy: long episodes on different ranks in turn"),
    Scenario("healthy_pipeline_bubbles", "Healthy: pipeline stages that wait seconds for each other"),
    Scenario("healthy_gathered_eval", "Healthy: a long evaluation with a collective per batch", nodes=2),
)

SCENARIOS = {scenario.script: scenario for scenario in _ONE_SCRIPT_EACH} | {
    "late_master": Scenario("healthy_join", "The rendezvous host starts after the nodes", master_delay=12),
    "nan_skip_two_ranks": Scenario("nan_skip", "The NaN batch, with two ranks", nodes=2),
    "rank0_only_reduce_two_ranks": Scenario("rank0_only_reduce", "Rank 0's helper, with two ranks", nodes=2),
    "send_ring_two_ranks": Scenario("send_ring", "Both ranks send first", nodes=2),
}

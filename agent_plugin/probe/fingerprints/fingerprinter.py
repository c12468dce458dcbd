"""Takes a fingerprint when one is due, and sends it once its samples have reached the host."""

import sys
from collections.abc import Callable
from time import monotonic, thread_time
from types import ModuleType
from typing import Any, NamedTuple
from weakref import ref

from .. import torch_compat
from ..channel import Channel
from ..frames import Ownership
from ..measuring.meter import Meter
from ..messages import Described, Fingerprinted, Frame
from ..progress import Progress
from ..wrapping import observe
from .averaging import Averaging
from .batches import Batch
from .local_gradient import LocalGradient, Sums
from .models import Models, Trained, has_gradients, some_gradients
from .schedule import WIDE_JOB, Schedule
from .tensors import HostCopy, checksum, sample
from .weight_history import Fields, WeightHistory
from .weights import ELEMENTS, Weights, part_names

MOST_NAMES = 8  # of parameters that DDP does not reduce
MOST_DESCRIPTIONS = 32  # a script may change what it trains in every step


class Pending(NamedTuple):
    """A fingerprint whose samples may still be on a GPU."""

    fields: Fields
    layout: int  # a checksum of the parameters' names
    finds_replicas: bool  # no wrapper says which ranks are replicas, so the first fingerprints must
    weights: Weights
    batch: Batch | None
    gradients: Sums | None
    changes: HostCopy | None
    applied: HostCopy | None


class Fingerprinter:
    """Is told of each forward pass, backward pass and optimizer's step. Mostly it only counts them."""

    def __init__(self, channel: Channel, ownership: Ownership, progress: Progress, meter: Meter) -> None:
        self._meter = meter
        self._channel = channel
        self._ownership = ownership
        self._progress = progress
        self._schedule = Schedule()
        self._models = Models()
        self._history = WeightHistory()
        self._averaging = Averaging(meter)
        self._gradient = LocalGradient(meter, progress.steps)
        self._pending: Pending | None = None
        self._batch: Batch | None = None  # set while the next backward pass may have a fingerprint
        self._latest_optimizer: Callable[[], object] = lambda: None
        self._began = 0.0
        self._forwards = self._steps = 0  # the counts at the latest backward pass
        self._is_reduced = False  # DDP has reduced gradients since the latest step
        self._sync = "bypassed"  # how DDP has been called since then, if it has not reduced
        self._unreduced_steps = 0
        self._had_gradients: set[bool] = set()  # at optimizers' steps, while the weights do not change
        self._applied: HostCopy | None = None  # a sample of the gradients of one such step
        self._forward_line: Frame | None = None
        self._plateau_line: Frame | None = None
        self._described: set[int] = set()
        self._take: Callable[[str], None] | None = None

    @property
    def _world_size(self) -> int:
        return len(self._progress.groups.get("0", ()))

    def attach(self) -> None:
        self._meter.on_optimizer.append(self._optimizer_stepped)
        self._meter.on_backward.append(self._backward_begins)

    def watch_ddp(self, module: ModuleType) -> None:
        def making_reducer(model: object, parameters: list[Any], *_: object, **__: object) -> None:
            self._models.add_model(model, parameters)

        def forward(model: Any, /, *args: object, **kwargs: object) -> None:
            if schedule.reductions < schedule.calm_until and model.require_backward_grad_sync:
                return
            if self._sync != "paused" and torch.is_grad_enabled():
                self._sync = "own" if model.require_backward_grad_sync else "paused"
            if self._batch:
                self._note_inputs(args, kwargs)

        torch, ddp, schedule = sys.modules["torch"], module.DistributedDataParallel, self._schedule
        observe(ddp, torch_compat.DDP_MAKES_REDUCER, making_reducer, self._channel)
        original = getattr(ddp, torch_compat.DDP_BEFORE_FORWARD)
        observe(ddp, torch_compat.DDP_BEFORE_FORWARD, forward, self._channel)
        torch_compat.trace_as(original, getattr(ddp, torch_compat.DDP_BEFORE_FORWARD))

    def watch_fsdp(self, module: ModuleType) -> None:
        def forward(state: object, _module: object, args: object, kwargs: object) -> None:
            self._models.has_fsdp = True
            if self._batch and torch_compat.begins_fsdp_forward(state):
                self._note_inputs(args, kwargs)

        original = getattr(module.FSDPState, torch_compat.FSDP_BEFORE_FORWARD)
        observe(module.FSDPState, torch_compat.FSDP_BEFORE_FORWARD, forward, self._channel)
        torch_compat.trace_as(original, getattr(module.FSDPState, torch_compat.FSDP_BEFORE_FORWARD))

    def watch_fsdp1(self, module: ModuleType) -> None:
        def forward(model: Any, _module: object, args: object, kwargs: object) -> None:
            if self._batch and torch_compat.is_fsdp1_root(model):
                self._models.note_fsdp1(model)
                self._note_inputs(args, kwargs)

        original = getattr(module, torch_compat.FSDP_BEFORE_FORWARD)
        observe(module, torch_compat.FSDP_BEFORE_FORWARD, forward, self._channel)
        torch_compat.trace_as(original, getattr(module, torch_compat.FSDP_BEFORE_FORWARD))

    def watch_plateau(self, schedulers: ModuleType) -> None:
        def stepping(*_: object, **__: object) -> None:
            self._plateau_line = self._ownership.here()

        observe(schedulers.ReduceLROnPlateau, "step", stepping, self._channel)

    def watch_averagers(self, averagers: ModuleType) -> None:
        """Takes one of torch's model averagers for local SGD, however long its first period is."""

        def creating(*_: object, **__: object) -> None:
            self._averaging.seen = True

        observe(averagers.ModelAverager, "__init__", creating, self._channel)

    def _note_inputs(self, args: object, kwargs: object) -> None:
        if self._batch and not self._meter.is_capturing and sys.modules["torch"].is_grad_enabled():
            self._batch.add((args, kwargs))
            self._forward_line = self._forward_line or self._ownership.here()

    def _optimizer_stepped(self, optimizer: Any, _step: int) -> None:
        if self._latest_optimizer() is not optimizer:
            self._latest_optimizer = ref(optimizer)
            self._models.add_optimizer(optimizer)
        if self._history.is_still:
            self._note_gradients(optimizer)
        if not self._is_reduced and not self._meter.is_capturing:
            self._averaging.stepped(optimizer)

    def _note_gradients(self, optimizer: Any) -> None:
        """Notes what may explain weights that stand still."""
        if True not in self._had_gradients:
            self._had_gradients.add(has_gradients(optimizer))
        is_wanted = self._schedule.next_is_due and not self._applied and not self._meter.is_capturing
        if is_wanted and (gradients := some_gradients(optimizer)):
            self._applied = HostCopy(self._meter, [sample(item, ELEMENTS) for item in gradients])

    def _backward_begins(self, _roots: object) -> None:
        progress, schedule = self._progress, self._schedule
        steps, forwards = progress.steps.count, progress.forwards
        if schedule.reductions < schedule.calm_until and forwards != self._forwards and self._is_reduced:
            # Nearly every step of a DDP job ends here.
            schedule.reductions += 1
            self._steps, self._forwards, self._sync = steps, forwards, "bypassed"
            return
        sync, was_local = self._sync, steps != self._steps and not self._is_reduced
        if steps != self._steps:
            self._is_reduced, self._sync = False, "bypassed"
        reduces, self._steps, self._forwards = forwards != self._forwards, steps, forwards
        self._is_reduced |= reduces
        self._unreduced_steps += was_local
        if not (reduces or was_local):
            return
        is_due = schedule.advance(reduces)
        if not (is_due or was_local or schedule.next_is_due or self._batch):
            return
        if self._meter.is_capturing:
            self._batch = None
            return
        if was_local:
            self._averaging.backward_begins()
        if is_due and steps and not self._pending:
            # Only now is Dynamo imported, by the optimizer.
            self._take = self._take or torch_compat.outside_graphs(lambda sync: self._take_timed(sync))
            self._take("reduced" if reduces else sync if self._models.has_ddp else "own")
        self._batch = Batch(self._meter, torch_compat.generator_state()) if schedule.next_is_due else None

    def _take_timed(self, sync: str) -> None:
        began, now = thread_time(), monotonic()
        try:
            self._take_now(sync, now)
        finally:  # so that a failure is not repeated in every step
            self._schedule.taken(now, thread_time() - began, self._world_size)

    def _take_now(self, sync: str, now: float) -> None:
        schedule = self._schedule
        trained = self._models.trained()
        if not trained or not trained.tensors:
            return
        self._began = self._began or now
        layout = checksum(trained.names)
        init = self._progress.init
        compares = bool(init and torch_compat.moves_data(init["backend"])) and not trained.may_differ
        team = 0
        if compares and trained.members:
            # Under FSDP, the ranks' layouts differ where a shard is empty.
            team = checksum(trained.members[:2], len(trained.members), trained.wrapper == "ddp" and layout)
        fields = {
            "reductions": schedule.reductions,
            "local_steps": schedule.local_steps,
            "step": self._progress.steps.count,
            "seconds": round(now - self._began, 1),
            "team": team,
            "replicas": team if trained.wrapper == "ddp" else 0,
            "sync": sync,
            "unreduced_steps": self._unreduced_steps if trained.wrapper == "ddp" else 0,
            "rates": trained.rates,
            "no_gradients": self._had_gradients == {False},
        }
        has_time = not schedule.is_quick
        self._pending = Pending(
            fields,
            layout,
            compares and has_time and trained.wrapper != "ddp" and self._world_size <= WIDE_JOB,
            Weights(self._meter, trained),
            self._batch,
            self._gradient.collect(),
            self._averaging.collect(),
            self._applied,
        )
        self._applied = None
        self._gradient.watch(trained.reduced if has_time else ())
        watches = trained.wrapper == "ddp" or (has_time and trained.wrapper == "none")
        first = trained.tensors[0]
        self._averaging.watch(first if watches else None, self._models.optimizer_id(first))
        self._describe(trained, team, layout)
        if self._meter.copies.busy:
            self._meter.copies.after_all(self._send)
        else:
            self._send()

    def _describe(self, trained: Trained, team: int, layout: int) -> None:
        """Sends the names and lines that a finding needs, whenever they have changed."""
        if (
            self._progress.rank != min(trained.members, default=0)
            or len(self._described) >= MOST_DESCRIPTIONS
        ):
            return
        key = checksum(team, layout, bool(self._forward_line), bool(self._plateau_line))
        if key in self._described:
            return
        self._described.add(key)
        groups = list(self._progress.groups.values())
        if own := next((group for group in groups if sorted(group) == trained.members), None):
            groups.remove(own)
        fields: Fields = {
            "rank": 0,
            "team": team,
            "parts": part_names(trained.names),
            "unreduced": trained.unreduced[:MOST_NAMES],
            "sharded": trained.wrapper == "fsdp",
            "group_sizes": sorted({*map(len, groups), *trained.inner_sizes}),
            "forward": self._forward_line,
            "backward": self._ownership.here(),
            "plateau": self._plateau_line,
        }
        self._channel.send(Described(type="described", model=fields))

    def _send(self) -> None:
        """Completes the pending fingerprint. After a copy from a GPU, this runs on the probe's thread."""
        pending, self._pending = self._pending, None
        if not pending or not pending.weights.copy.values:
            return
        fields = pending.fields
        fields |= self._history.add(pending.weights.digest(), fields["step"], fields["seconds"])
        if not self._history.is_still:
            self._had_gradients.clear()
        if not pending.weights.shows_any_step and not fields["no_gradients"] and any(fields["rates"]):
            fields["still_steps"] = 0
        if self._history.is_still and pending.applied and pending.applied.values:
            fields["zero_gradients"] = not any(pending.applied.values)
        if pending.finds_replicas:
            fields["replicas"] = self._history.replicas(pending.layout)
        if not fields["replicas"] and "weights" in fields:
            # They are finite, and nobody compares them. Without them a node's ranks share one fingerprint.
            del fields["weights"], fields["parts"]
        if pending.batch and (batch := pending.batch.fingerprint()):
            fields |= {"batches": [batch], "noise": pending.batch.is_noise}
        fields["bad_gradient_from"] = self._gradient.not_finite_since(pending.gradients)
        fields["averaged"] = self._averaging.read(pending.changes)
        self._channel.send(Fingerprinted(type="fingerprinted", fingerprint=fields))

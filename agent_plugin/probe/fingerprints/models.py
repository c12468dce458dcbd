"""Finds the parameters that a rank trains, their names, and the ranks that it shares them with."""

import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from weakref import ref

from .. import torch_compat
from .tensors import can_sample

MOST_PARAMETERS = 512  # of a model with more, evenly spread ones are sampled
MOST_MODELS = 8
MOST_OPTIMIZERS = 16
MOST_RATES = 8
MOST_EXTRA = 16  # parameters that DDP does not reduce, beside the evenly spread ones

# "ddp": the members hold the same weights. "fsdp": they hold shards. "none": the members are not known.
Wrapper = Literal["ddp", "fsdp", "none"]


class Trained(NamedTuple):
    """What a rank trains at this moment. It holds the script's tensors, so it must not be kept."""

    wrapper: Wrapper
    members: list[int]  # the ranks that train it together
    names: list[str]
    tensors: list[Any]  # one for each name; of a sharded parameter, this rank's shard
    outside: list[Any]  # what an optimizer trains beside a DDP model
    reduced: list[Any]  # those of `tensors` whose gradients DDP averages
    unreduced: list[str]  # the names of the rest, in a DDP model
    rates: list[float]  # the learning rate of each parameter group
    may_differ: bool  # replicas are not meant to be equal at equal positions
    inner_sizes: tuple[int, ...] = ()  # of its mesh, after the first dimension; ranks there may share a batch


def _spread(items: list[Any], most: int = MOST_PARAMETERS) -> list[Any]:
    stride = -(-len(items) // most) | 1  # odd, so that it takes weights and biases
    return items[::stride]


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def rates_of(optimizer: Any) -> list[float]:
    """Returns an optimizer's learning rates, but for those that only a GPU knows."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float(rate) for rate in rates if isinstance(rate, int | float) or getattr(rate, "is_cpu", False)]


def has_gradients(optimizer: Any) -> bool:
    return any(parameter.is_leaf and parameter.grad is not None for parameter in _parameters(optimizer))


def some_gradients(optimizer: Any) -> list[Any]:
    """Returns gradients from all over an optimizer's parameters, of one device."""
    gradients = [parameter.grad for parameter in _parameters(optimizer) if parameter.is_leaf]
    chosen = list(filter(can_sample, _spread([item for item in gradients if item is not None], MOST_EXTRA)))
    return [item for item in chosen if item.device == chosen[0].device]


class Models:
    """Knows the script's DDP models and optimizers, by weak references."""

    def __init__(self) -> None:
        self._models: list[tuple[ref[Any], frozenset[int]]] = []  # each with the ids of what it reduces
        self._optimizers: dict[int, ref[Any]] = {}
        self.has_fsdp = False
        self._fsdp1_members: list[int] = []

    def add_model(self, model: Any, reduced: list[Any]) -> None:
        live = [pair for pair in self._models if pair[0]() is not None]
        self._models = [*live[1 - MOST_MODELS :], (ref(model), frozenset(map(id, reduced)))]

    def note_fsdp1(self, model: Any) -> None:
        self._fsdp1_members = self._fsdp1_members or torch_compat.members_of(model.process_group)

    def add_optimizer(self, optimizer: Any) -> None:
        known = self._optimizers.get(id(optimizer))
        if known is None or known() is not optimizer:
            live = {key: other for key, other in self._optimizers.items() if other() is not None}
            if len(live) < MOST_OPTIMIZERS:
                self._optimizers = live | {id(optimizer): ref(optimizer)}

    def optimizer_id(self, parameter: Any) -> int:
        """Returns the id of the optimizer that was the first to step with this parameter, or 0."""
        for key, known in self._optimizers.items():
            if (each := known()) is not None and any(item is parameter for item in _parameters(each)):
                return key
        return 0

    @property
    def has_ddp(self) -> bool:
        return bool(self._models)

    def trained(self) -> Trained | None:
        """Returns what is trained, or None while no optimizer has stepped."""
        optimizers = [item for known in self._optimizers.values() if (item := known()) is not None]
        if not optimizers:
            return None
        models = [(model, reduced) for known, reduced in self._models if (model := known()) is not None]
        if models:
            return _of_ddp(models, optimizers)
        trained = _of_optimizers(optimizers, self.has_fsdp)
        return (
            trained._replace(wrapper="fsdp", members=self._fsdp1_members) if self._fsdp1_members else trained
        )


def _is_scalar(parameter: Any, beside: list[Any]) -> bool:
    """Whether it is a number of its own, and not the bias of a layer with one output."""
    return not parameter.dim() or (parameter.numel() == 1 and all(item.numel() == 1 for item in beside))


def _of_ddp(models: list[tuple[Any, frozenset[int]]], optimizers: list[Any]) -> Trained:
    """Returns the parameters of all the models that have the same group as the latest one."""
    group = models[-1][0].process_group
    models = [pair for pair in models if pair[0].process_group is group]
    reduced_ids = frozenset().union(*(ids for _, ids in models))
    named: dict[int, tuple[str, Any]] = {}
    for model, _ in models:
        prefix = f"{type(model.module).__name__}." if len(models) > 1 else ""
        for name, parameter in model.module.named_parameters():
            if parameter.requires_grad and not torch_compat.ddp_ignores(model, name):
                named.setdefault(id(parameter), (prefix + name.replace("_orig_mod.", ""), parameter))
    own = [each for each in optimizers if any(id(parameter) in named for parameter in _parameters(each))]
    beside = [item for each in optimizers for item in _parameters(each) if id(item) not in named]
    beside = [item for item in beside if item.requires_grad]
    # A scalar, such as a learned temperature, is no shard. A larger parameter may be each rank's own.
    for index, scalar in enumerate(item for item in beside if _is_scalar(item, beside)):
        named[id(scalar)] = f"scalar {index} outside the model", scalar
    unreduced = [pair for key, pair in named.items() if key not in reduced_ids]
    chosen = dict(_spread(list(named.values())) + unreduced[:MOST_EXTRA])
    chosen = {name: parameter for name, parameter in chosen.items() if can_sample(parameter)}
    outside = _spread([item for item in beside if id(item) not in named], MOST_EXTRA)
    return Trained(
        wrapper="ddp",
        members=torch_compat.members_of(group),
        names=list(chosen),
        tensors=list(chosen.values()),
        outside=list(filter(can_sample, outside)),
        reduced=[parameter for parameter in chosen.values() if id(parameter) in reduced_ids],
        unreduced=[name for name, _ in unreduced],
        rates=[rate for each in own for rate in rates_of(each)][:MOST_RATES],
        may_differ=any(torch_compat.ddp_lets_replicas_differ(model) for model, _ in models),
    )


def _of_optimizers(optimizers: list[Any], has_fsdp: bool) -> Trained:
    parameters = [item for each in optimizers for item in _parameters(each) if item.requires_grad]
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    sharded = next((item for item in parameters if isinstance(item, dtensor)), None)
    chosen = {}
    for index, parameter in _spread(list(enumerate(parameters))):
        tensor = torch_compat.local_shard(parameter) if isinstance(parameter, dtensor) else parameter
        if can_sample(tensor):
            chosen[f"parameter {index} of shape {list(parameter.shape)}"] = tensor
    members = torch_compat.mesh_members(sharded) if has_fsdp and sharded is not None else []
    return Trained(
        wrapper="fsdp" if members else "none",
        members=members,
        names=list(chosen),
        tensors=list(chosen.values()),
        outside=[],
        reduced=[],
        unreduced=[],
        rates=[rate for each in optimizers for rate in rates_of(each)][:MOST_RATES],
        may_differ=False,
        inner_sizes=() if sharded is None else tuple(sharded.device_mesh.shape[1:]),
    )

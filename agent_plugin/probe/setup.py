"""Tells what a rank runs with, for `elasticboard compare`. It imports nothing for that."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from . import messages
from .frames import absolute
from .gpus import initialised_cuda

PACKAGES = (
    *("torch", "torchvision", "triton", "numpy", "transformers", "accelerate", "datasets", "peft", "trl"),
    *("lightning", "pytorch_lightning", "deepspeed", "flash_attn", "xformers", "transformer_engine"),
    *("bitsandbytes", "diffusers", "timm", "PIL"),
)
# Those that bear on speed. Each is known not to hold a secret, which no pattern of names could promise.
VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TOKENIZERS_PARALLELISM", "PYTHONMALLOC", "PYTHONTRACEMALLOC"),
    *(
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUBLAS_WORKSPACE_CONFIG",
        "NVIDIA_TF32_OVERRIDE",
    ),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *(
        "TORCH_DISTRIBUTED_DEBUG",
        "TORCH_NCCL_DESYNC_DEBUG",
        "TORCH_NCCL_NAN_CHECK",
        "TORCH_NCCL_HIGH_PRIORITY",
    ),
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("NCCL_DEBUG", "NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"),
    *(
        "NCCL_NET",
        "NCCL_NET_GDR_LEVEL",
        "NCCL_IB_DISABLE",
        "NCCL_IB_HCA",
        "NCCL_IB_GID_INDEX",
        "NCCL_CROSS_NIC",
    ),
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_NVLS_ENABLE", "NCCL_SOCKET_IFNAME"),
    *("GLOO_SOCKET_IFNAME", "FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA"),
)
LONGEST_VALUE = 200  # characters


def _read(getters: dict[str, Callable[[], object]]) -> dict[str, str]:
    """Returns the values as text, without those that this version or build of a package lacks."""
    found = {}
    for name, get in getters.items():
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError):
            if (value := get()) is not None:
                found[name] = str(value)[:LONGEST_VALUE]
    return found


def _versions(torch: Any) -> dict[str, str]:
    def version_of(package: str) -> Callable[[], object]:
        return lambda: sys.modules[package].__version__

    getters: dict[str, Callable[[], object]] = {"Python": lambda: sys.version.split()[0]}
    getters |= {package: version_of(package) for package in PACKAGES}
    if initialised_cuda():
        getters["CUDA"] = lambda: torch.version.cuda
        getters["NCCL"] = lambda: ".".join(map(str, torch.cuda.nccl.version()))
    return _read(getters)


def _settings(torch: Any, optimizer: Any) -> dict[str, str]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    getters: dict[str, Callable[[], object]] = {
        "optimizer": lambda: type(optimizer).__name__,
        "its parameters": lambda: f"{sum(parameter.numel() for parameter in parameters):,}",
        "their type": lambda: ", ".join(
            sorted({f"{item.dtype} on {item.device.type}" for item in parameters})
        ),
        "distributed backend": lambda: torch.distributed.is_initialized() and torch.distributed.get_backend(),
        "threads": torch.get_num_threads,
        "anomaly detection": torch.is_anomaly_enabled,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
        "float32 matmul precision": lambda: torch.backends.cuda.matmul.fp32_precision,
    }
    return _read(getters)


def describe(optimizer: object) -> messages.Setup:
    """Returns the set-up as it is at the first call of an optimizer."""
    torch, script = sys.modules["torch"], vars(sys.modules.get("__main__", sys)).get("__file__")
    return messages.Setup(
        type="setup",
        versions=_versions(torch),
        settings=_settings(torch, optimizer),
        env={name: os.environ[name][:LONGEST_VALUE] for name in VARIABLES if name in os.environ},
        script=absolute(script) if isinstance(script, str) else "",
    )

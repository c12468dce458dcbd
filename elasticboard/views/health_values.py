"""Turns a node's health into named numbers, for the charts, `job.health()` and /metrics alike."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from elasticboard import events as ev

HOST = "host"

MEANINGS = {
    "host_memory_used_bytes": "Host memory in use, without cache that can be reclaimed.",
    "host_memory_limit_bytes": "The cgroup's memory limit, or the host's memory.",
    "cpu_throttled_ratio": "The share of periods in which the cgroup used up its CPU quota.",
    "cpu_pressure_ratio": "The share of time in which some task waited for a CPU.",
    "memory_pressure_ratio": "The share of time in which some task waited for memory.",
    "io_pressure_ratio": "The share of time in which some task waited for I/O.",
    "disk_free_bytes": "Free space on /dev/shm, or where checkpoints go.",
    "disk_size_bytes": "The size of that file system.",
    "gpu_utilization_ratio": "The share of time in which a kernel ran, even one that only waits.",
    "gpu_memory_used_bytes": "GPU memory in use by all processes.",
    "gpu_memory_size_bytes": "The GPU's memory.",
    "gpu_power_watts": "The GPU's power draw.",
    "gpu_temperature_celsius": "The GPU's temperature.",
    "gpu_throttled": "1 if the GPU is slowed down by anything but its power cap.",
    "gpu_lost": "1 if the driver cannot reach the GPU.",
    "gpu_nvlinks_down": "NVLinks that were up and are down.",
    "gpu_ecc_corrected_total": "Corrected ECC errors since the node started.",
    "gpu_ecc_uncorrected_total": "Uncorrectable ECC errors since the node started.",
    "gpu_nvlink_errors_total": "NVLink errors since the node started.",
    "port_up": "1 if the InfiniBand or RoCE port is active.",
    "port_rate_gbps": "The port's rate, in gigabits a second.",
    "port_errors_total": "The port's errors of all kinds since the node started.",
}


class HealthValue(NamedTuple):
    """One number of one reading."""

    device: str  # `HOST`, "GPU 3", a port or a folder
    rank: int | None  # the lowest that uses a GPU
    name: str  # a key of `MEANINGS`
    value: float


def slowdowns(gpu: ev.GpuHealth) -> list[str]:
    """Returns why a GPU is throttled, without the power cap, which is normal under load."""
    return [reason for reason in gpu.throttled if reason != "power cap"]


def _host_values(host: ev.HostHealth) -> dict[str, float | None]:
    return {
        "host_memory_used_bytes": host.memory_used,
        "host_memory_limit_bytes": host.memory_limit,
        "cpu_throttled_ratio": host.cpu_throttled,
        "cpu_pressure_ratio": host.cpu_pressure,
        "memory_pressure_ratio": host.memory_pressure,
        "io_pressure_ratio": host.io_pressure,
    }


def _gpu_values(gpu: ev.GpuHealth, device: ev.GpuDevice | None) -> dict[str, float | None]:
    return {
        "gpu_utilization_ratio": None if gpu.utilization is None else gpu.utilization / 100,
        "gpu_memory_used_bytes": gpu.memory_used,
        "gpu_memory_size_bytes": device.memory if device else None,
        "gpu_power_watts": gpu.power,
        "gpu_temperature_celsius": gpu.temperature,
        "gpu_throttled": bool(slowdowns(gpu)),
        "gpu_lost": gpu.lost,
        "gpu_nvlinks_down": gpu.nvlinks_down,
        "gpu_ecc_corrected_total": gpu.ecc_corrected,
        "gpu_ecc_uncorrected_total": gpu.ecc_uncorrected,
        "gpu_nvlink_errors_total": gpu.nvlink_errors,
    }


def _port_values(port: ev.PortHealth) -> dict[str, float | None]:
    return {
        "port_up": port.state == "ACTIVE",
        "port_rate_gbps": port.rate,
        "port_errors_total": sum(port.errors.values()),
    }


def _known(device: str, rank: int | None, values: Mapping[str, float | None]) -> list[HealthValue]:
    return [
        HealthValue(device, rank, name, float(value)) for name, value in values.items() if value is not None
    ]


def health_values(health: ev.NodeHealth, devices: Mapping[int, ev.GpuDevice]) -> Iterator[HealthValue]:
    """Yields every number that could be read. `devices` are the node's GPUs by index."""
    yield from _known(HOST, None, _host_values(health.host))
    for disk in {disk.path: disk for disk in health.host.disks}.values():  # one path may have two roles
        yield from _known(disk.path, None, {"disk_free_bytes": disk.free, "disk_size_bytes": disk.total})
    for gpu in health.gpus:
        values = _gpu_values(gpu, devices.get(gpu.index))
        if gpu.lost:  # its zeros were not read, and would pass for good news
            values = {name: value for name, value in values.items() if value}
        yield from _known(f"GPU {gpu.index}", min(gpu.ranks, default=None), values)
    for port in health.ports:
        yield from _known(port.name, None, _port_values(port))

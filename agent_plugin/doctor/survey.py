"""Finds out what a node can know by itself: its versions, names, GPUs and ports."""

import contextlib
import importlib.metadata
import os
import platform
import socket

import torch

from agent_plugin.doctor import network
from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.options import Options
from agent_plugin.doctor.reports import Cuda, Gpu, Hardware, Network, Survey
from agent_plugin.doctor.workers import Workers
from agent_plugin.health.mapping import visible_devices
from agent_plugin.health.reading import Reading, take_reading
from agent_plugin.membership.connect import own_address

MAX_GPUS = 64  # of one node; the reading tells of faults only for GPUs that a worker would use
READING_WITHIN = 45.0  # seconds; NVML has its own limit of 30, but sysfs can block too


def _versions(driver: str) -> dict[str, str]:
    has_nccl = torch.distributed.is_nccl_available()
    versions = {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "",
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "",
        "driver": driver,
        "elasticboard": importlib.metadata.version("elasticboard"),
    }
    return {part: version for part, version in versions.items() if version}


def _network(options: Options) -> Network:
    params, master_name, address = options.rendezvous, "", ""
    if params:
        if params.backend != "static":
            master_name = params.local_addr or network.full_name()
        with contextlib.suppress(TimeoutError):
            address = in_background(lambda: own_address(params)).result(network.RESOLVE_WITHIN)
    return Network(
        machine=network.machine_id(),
        hostname=network.resolve(socket.gethostname()),
        master_name=master_name,
        address=address,
        interfaces=tuple(name for _, name in socket.if_nameindex()),
        gloo_interfaces=os.environ.get("GLOO_SOCKET_IFNAME", ""),
        nccl_interfaces=os.environ.get("NCCL_SOCKET_IFNAME", ""),
    )


def hardware_of(reading: Reading, cuda: Cuda, visible: str | None) -> Hardware:
    """Returns the part of a reading that concerns a job with this CUDA_VISIBLE_DEVICES."""
    faults = {fault.gpu: fault.what for fault in reading.faults}
    for sample in reading.samples:
        if sample.open_error:
            faults.setdefault(sample.index, f"cannot be opened by the driver ({sample.open_error})")
    samples = {sample.index: sample for sample in reading.samples}
    states = {health.index: health for health in reading.health.gpus}
    gpus = tuple(
        Gpu(
            device,
            fault=faults.get(device.index, ""),
            ecc_uncorrected=samples[device.index].ecc_uncorrected or 0,
            remap_pending=health.remap_pending,
            remap_failed=health.remap_failed,
            throttled=tuple(reason for reason in health.throttled if reason != "power cap"),
            nvlinks_up=samples[device.index].nvlinks_up,
            memory_used=health.memory_used,
        )
        for device in visible_devices(visible, reading.devices)
        if (health := states.get(device.index))
    )
    error = f"cannot be used: {reading.error}" if reading.error else ""
    if reading.health.driver_silent:
        error = f"did not answer in {reading.health.driver_silent:g} s"
    return Hardware(gpus, cuda, visible, error, reading.health.ports, reading.ports_down)


def take_survey(options: Options, workers: Workers) -> Survey:
    """Starts the first worker, and returns this node's survey without the parts that need the other nodes."""
    pending = in_background(lambda: take_reading(MAX_GPUS))
    own_network, cuda = _network(options), workers.prepare(1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        reading = pending.result(READING_WITHIN)
    except TimeoutError:
        error = f"or the InfiniBand driver did not answer in {READING_WITHIN:g} s"
        driver, hardware = "", Hardware((), cuda, visible, error)
    else:
        driver, hardware = reading.driver, hardware_of(reading, cuda, visible)
    return Survey(options.flags, _versions(driver), own_network, hardware)

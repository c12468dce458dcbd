"""Shows one node's latest reading: its host, GPUs and ports."""

from collections.abc import Iterator

from elasticboard import events as ev
from elasticboard.events.text import format_bytes, format_duration, format_ranks, plural
from elasticboard.state import HealthReading, Job, gpu_devices
from elasticboard.views.health_values import slowdowns
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.node_status import standing_faults
from elasticboard.views.parts import facts, pill, table

NEARLY_FULL = 0.9  # the share from which a meter is amber


def percent(share: float) -> str:
    return f"{share:.0%}"


def _with_unit(value: int | None, unit: str) -> str:
    return "" if value is None else f"{value:,}{unit}"


def meter(used: int | None, limit: int | None, *, warns: bool = True) -> Html:
    """Returns bytes in use against their limit, as a bar and as text."""
    if used is None or not limit:
        return join("" if used is None else format_bytes(used))
    share = min(1.0, max(0.0, used / limit))
    tone = "wait" if warns and share >= NEARLY_FULL else "save"
    bar = tag(f"span.meter.{tone}", tag("span", style=f"width:{share:.0%}"), aria_hidden="true")
    return join(bar, f"{format_bytes(used)} of {format_bytes(limit)}")


def _host(health: ev.NodeHealth) -> Iterator[tuple[str, Content]]:
    host = health.host
    if host.memory_used is not None:
        yield "Host memory", meter(host.memory_used, host.memory_limit)
    shares = {
        "CPU throttled": host.cpu_throttled,
        "CPU pressure": host.cpu_pressure,
        "Memory pressure": host.memory_pressure,
        "I/O pressure": host.io_pressure,
    }
    yield from ((name, percent(share)) for name, share in shares.items() if share is not None)
    for disk in host.disks:
        name = (
            f"Free for checkpoints in {disk.path}" if disk.role == "checkpoints" else f"Free on {disk.path}"
        )
        yield name, f"{format_bytes(disk.free)} of {format_bytes(disk.total)}"
    if health.driver_silent:
        yield "GPU driver silent for", format_duration(health.driver_silent)


def _gpu_errors(gpu: ev.GpuHealth) -> Iterator[str]:
    if gpu.recovery_action:
        yield f"the driver asks for: {gpu.recovery_action}"
    if gpu.remap_failed or gpu.remap_pending:
        yield "row remapping failed" if gpu.remap_failed else "row remapping pending"
    counts = {
        "uncorrectable ECC error": gpu.ecc_uncorrected,
        "corrected ECC error": gpu.ecc_corrected,
        "NVLink error": gpu.nvlink_errors,
    }
    yield from (plural(count, noun) for noun, count in counts.items() if count)
    if gpu.nvlinks_down:
        yield f"{plural(gpu.nvlinks_down, 'NVLink')} down"


def _users(gpu: ev.GpuHealth, in_round: bool) -> Html:
    """Returns the cell of a GPU's ranks. Those of a node that is out of the round are elsewhere by now."""
    if not gpu.ranks:
        return tag("td")
    guess = "No CUDA context was seen. This follows from CUDA_VISIBLE_DEVICES and LOCAL_RANK."
    note = gpu.assumed and tag("span.muted", " (assumed)", data_tip=guess)
    return tag("td", not in_round and "formerly ", format_ranks(gpu.ranks), note)


def _gpu_row(gpu: ev.GpuHealth, device: ev.GpuDevice, fault: ev.HardwareFault | None, in_round: bool) -> Html:
    limit = tag("span.muted", f" of {device.power_limit:,}") if device.power_limit and gpu.power else None
    throttling = ", ".join(gpu.throttled)
    broken = fault.what if fault else "lost by the driver" if gpu.lost else ""
    return tag(
        "tr.differs" if broken else "tr",
        tag("td", tag("b", f"GPU {gpu.index}"), data_tip=f"{device.name}\n{device.uuid}".strip() or None),
        _users(gpu, in_round),
        tag("td.number", _with_unit(gpu.utilization, "%")),
        tag("td", meter(gpu.memory_used, device.memory, warns=False)),
        tag("td.number", _with_unit(gpu.power, " W"), limit),
        tag("td.number", _with_unit(gpu.temperature, " °C")),
        tag("td", pill("wait", throttling) if slowdowns(gpu) else throttling),
        tag("td.wide", broken and tag("b.flag", broken, " "), "; ".join(_gpu_errors(gpu))),
        data_key=gpu.index,
    )


def _gpus(job: Job, reading: HealthReading) -> Html:
    devices = gpu_devices(job, reading.node)
    faults = {fault.gpu: fault for fault in standing_faults(job, reading.node)}
    in_round = bool(job.round and reading.node in job.round.placements)
    rows = (
        _gpu_row(gpu, devices.get(gpu.index) or ev.GpuDevice(gpu.index), faults.get(gpu.index), in_round)
        for gpu in reading.health.gpus
    )
    models = ", ".join(sorted({device.name for device in devices.values() if device.name}))
    headings = ("GPU", "Used by", ">Use", "Memory", ">Power", ">Temperature", "Throttling", "Errors")
    return join(tag("h3", "GPUs ", tag("small", models)), tag("div.gpus", table(headings, rows)))


def _port(port: ev.PortHealth) -> tuple[str, Content]:
    up = port.state == "ACTIVE"
    state = pill("good" if up else "fault", f"{port.rate:,} Gb/s" if up and port.rate else port.state.lower())
    return port.name, (state, [tag("p", f"{name} +{count:,}") for name, count in port.errors.items()])


def reading_detail(job: Job, reading: HealthReading) -> Html:
    """Returns a reading's figures. What the node does not have is left out."""
    health = reading.health
    ports = tag("h3", "InfiniBand ", tag("small", "with errors since the node started"))
    return join(
        facts(_host(health)),
        bool(health.gpus) and _gpus(job, reading),
        bool(health.ports) and (ports, facts(map(_port, health.ports))),
    )

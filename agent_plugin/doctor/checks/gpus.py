"""Checks that every node has enough GPUs, of the same kind and without faults."""

from collections import Counter
from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import listing, odd_ones_out, sides, verb
from agent_plugin.doctor.reports import Gpu, Reports, Survey
from agent_plugin.doctor.result import Check, Problem, Severity
from elasticboard.diagnosis.wording import clauses, node_names
from elasticboard.events.text import format_bytes, plural

BUSY_SHARE = 0.1  # of a GPU's memory; the driver itself reserves about a hundredth
RESET = "Reset the GPU with `nvidia-smi --gpu-reset`, or reboot. If it recurs, leave the node out."


def check(reports: Reports) -> Check:
    found, surveys = list(problems(reports)), list(reports.surveys.values())
    if not found and not any(survey.gpu_count for survey in surveys):
        return Check.skipped("GPUs", "There are none that the job could use.")
    first = surveys[0]
    count = f"{first.gpus_wanted} × {_kinds(first) or 'GPU'}"
    return Check.of("GPUs", found, f"{count}{' on each node' if len(surveys) > 1 else ''}.")


def problems(reports: Reports) -> Iterator[Problem]:
    surveys = {}
    errors = {node: _driver_error(survey) for node, survey in reports.surveys.items()}
    for error, nodes in sides(errors).items():
        if error:
            advice = "Run `nvidia-smi` there. If it hangs or fails too, reboot the node or leave it out."
            yield Problem("failed", nodes, f"On {node_names(nodes)}, the GPU driver {error}.", advice)
        else:
            surveys = {node: reports.surveys[node] for node in nodes}
    yield from _too_few(surveys)
    yield from _unusable(surveys)
    yield from _different_kinds(surveys)
    yield from _flawed(surveys)


def _driver_error(survey: Survey) -> str:
    return "" if survey.hardware.visible in ("", "-1") else survey.hardware.driver_error


def _used(survey: Survey) -> tuple[Gpu, ...]:
    return survey.hardware.gpus[: survey.gpus_wanted]


def _kinds(survey: Survey) -> str:
    return " and ".join(sorted({gpu.device.name for gpu in _used(survey)} - {""}))


def _too_few(surveys: dict[str, Survey]) -> Iterator[Problem]:
    most = max((survey.gpu_count for survey in surveys.values()), default=0)
    lacks = {}
    for node, survey in surveys.items():
        nproc, visible = survey.flags.nproc, survey.hardware.visible
        if nproc.isdecimal() and most and survey.gpu_count < int(nproc):
            lack = f"but --nproc-per-node is {nproc}"
        elif nproc in ("gpu", "auto") and survey.gpu_count < most:
            lack = f"while another node has {most}"
        elif nproc == "gpu" and not most:
            lack = "but --nproc-per-node is gpu"
        else:
            continue
        limit = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible}"
        lacks[node] = f"{plural(survey.gpu_count, 'GPU')}{limit}, {lack}"
    for lack, nodes in sides(lacks).items():
        advice = (
            "Compare `nvidia-smi -L` with what the scheduler was asked for: a GPU that has fallen off the "
            "bus is missing there. For a job on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
        )
        yield Problem("failed", nodes, f"{verb(nodes, 'has', 'have')} {lack}.", advice)


def _unusable(surveys: dict[str, Survey]) -> Iterator[Problem]:
    """Yields a problem for the nodes on which NVML shows GPUs but torch finds none."""
    builds = {
        node: survey.versions.get("CUDA", "")
        for node, survey in surveys.items()
        if survey.hardware.gpus and not survey.hardware.cuda.devices and not survey.hardware.cuda.error
    }
    for cuda, nodes in sides(builds).items():
        start = f"{verb(nodes, 'has', 'have')} GPUs, but torch"
        if cuda:
            advice = (
                f"Check that `nvidia-smi` shows CUDA {cuda} or later, and that nvidia-fabricmanager runs."
            )
            yield Problem("failed", nodes, f"{start} cannot use them.", advice)
        else:
            advice = "Unless the job is meant for the CPU, install a build of torch with CUDA."
            yield Problem("warning", nodes, f"{start} is built without CUDA.", advice)


def _different_kinds(surveys: dict[str, Survey]) -> Iterator[Problem]:
    kinds = {node: _kinds(survey) for node, survey in surveys.items() if _kinds(survey)}
    names = {gpu.device.name for survey in surveys.values() for gpu in _used(survey)}
    if len(names - {""}) > 1:  # a GPU that is lost has no name
        advice = "Ask the scheduler for one kind. Every step would wait for the slowest GPU."
        yield Problem("failed", odd_ones_out(kinds), f"The GPUs differ: {listing(kinds)}.", advice)


def _flaws(gpu: Gpu, usual_links: int) -> Iterator[tuple[Severity, str, str]]:
    """Yields a GPU's flaws, the worst first: how bad each is, what it is, and what to do."""
    if gpu.fault:
        yield "failed", gpu.fault, RESET
    if gpu.remap_failed:
        yield "failed", "has failed to remap a row of its memory", "Leave the node out, and have it replaced."
    if gpu.ecc_uncorrected:
        errors = plural(gpu.ecc_uncorrected, "uncorrectable ECC error")
        yield "failed", f"has had {errors} since its last reset", RESET
    if gpu.remap_pending:
        yield "warning", "has a row of memory to remap", "Reset the GPU before a long job."
    if gpu.throttled:
        yield "warning", f"is throttled ({', '.join(gpu.throttled)})", "Have its cooling and power checked."
    if gpu.nvlinks_up is not None and gpu.nvlinks_up < usual_links:
        links = f"has {gpu.nvlinks_up} NVLinks up, where others have {usual_links}"
        yield "warning", links, "Look at `nvidia-smi nvlink --status`, and reset the GPU."
    if gpu.memory_used and gpu.device.memory and gpu.memory_used > BUSY_SHARE * gpu.device.memory:
        advice = "`nvidia-smi` shows which processes hold it. End those that an earlier job has left."
        yield "warning", f"already has {format_bytes(gpu.memory_used)} of its memory in use", advice


def _flawed(surveys: dict[str, Survey]) -> Iterator[Problem]:
    everywhere = [gpu for survey in surveys.values() for gpu in _used(survey)]
    links = Counter((gpu.device.name, gpu.nvlinks_up or 0) for gpu in everywhere)
    usual_links = dict(sorted(links, key=lambda kind: (links[kind], kind)))  # the most common is last
    found: dict[tuple[Severity, str], list[tuple[str, str]]] = {}
    for node, survey in surveys.items():
        for gpu in _used(survey):
            for severity, what, advice in list(_flaws(gpu, usual_links[gpu.device.name]))[:1]:
                told = f"GPU {gpu.device.index} of {node} {what}"
                found.setdefault((severity, advice), []).append((node, told))
        for gpu in survey.hardware.gpus[survey.gpus_wanted :]:
            if gpu.fault:
                advice = "The job's workers would not use it. Have it reset when the node is free."
                told = f"GPU {gpu.device.index} of {node} {gpu.fault}"
                found.setdefault(("warning", advice), []).append((node, told))
    for (severity, advice), items in found.items():
        nodes = sorted({node for node, _ in items})
        yield Problem(severity, nodes, f"{clauses(told for _, told in items)}.", advice)

"""Completes what a probe tells of its rank's set-up with what the node knows."""

import contextlib
import hashlib
import importlib.metadata
import re

import psutil

from agent_plugin.health.cgroups import Memory
from agent_plugin.health.files import read_text
from agent_plugin.monitor import messages, sources
from agent_plugin.monitor.worker import Worker
from elasticboard.events import NodeSetup

CHECKSUM_LENGTH = 8  # hexadecimal digits; enough to see that the script has changed


def _hardware(worker: Worker, memory: Memory | None) -> dict[str, str]:
    found = {}
    if model := re.search(r"^model name\s*: (.+)", read_text("/proc/cpuinfo"), re.M):
        found["CPU"] = model[1]
    with contextlib.suppress(psutil.Error):
        if worker.process:
            found["cores that a rank may use"] = str(len(worker.process.cpu_affinity()))
    if memory:
        found["memory"] = f"{memory.limit / 2**30:.0f} GiB"  # alike nodes differ by a few megabytes
    return found


def node_setup(worker: Worker, told: messages.Setup, memory: Memory | None) -> NodeSetup:
    versions, settings = dict(told.versions), dict(told.settings)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["elasticboard"] = importlib.metadata.version("elasticboard")
    if told.script and (text := sources.text_of(told.script)):
        settings["script's checksum"] = hashlib.sha256(text.encode()).hexdigest()[:CHECKSUM_LENGTH]
    return NodeSetup(versions, settings, told.env, _hardware(worker, memory))

"""Judges one GPU by its samples and Xids. It does no I/O and reads no clock."""

import math

from agent_plugin.health.counters import Increases
from agent_plugin.health.driver import GpuSample
from agent_plugin.health.mapping import Use
from elasticboard import catalogue
from elasticboard.events import GpuDevice, GpuHealth, HardwareFault, HealthNotice
from elasticboard.events.health import Proof, Throttle, Topic

THROTTLED_AFTER = 3.0  # seconds; a GPU at its limits lowers its clocks for a moment now and then
ERRORS_RECENT = 300.0  # seconds for which a rise of an error counter is reported
XID_RECENT = 60.0  # seconds for which an Xid that proves no fault is reported

_THROTTLES: dict[int, Throttle] = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
_HALVES_CLOCKS = 0x8 | 0x40 | 0x80  # slowdowns by the hardware; healthy GPUs often have the others
_DRAIN_AND_RESET = 4
_RECOVERY_ACTIONS = {
    1: "reset",
    2: "reboot",
    3: "drain of peer-to-peer traffic",
    _DRAIN_AND_RESET: "drain and reset",
    5: "recovery of the IMEX domain",
    6: "bus reset",
    7: "reboot of the system",
}


def _throttles(sample: GpuSample) -> tuple[Throttle, ...]:
    return tuple(name for bit, name in _THROTTLES.items() if (sample.throttle or 0) & bit)


def _recovery_action(sample: GpuSample) -> str:
    if sample.recovery_action:
        return _RECOVERY_ACTIONS.get(sample.recovery_action, f"recovery of kind {sample.recovery_action}")
    return "reset" if sample.reset_required else ""


def _needs_recovery(sample: GpuSample) -> bool:
    """Whether the driver asks for a recovery action. A reset for a pending row remapping can wait."""
    can_wait = sample.recovery_action == _DRAIN_AND_RESET and sample.remap_pending
    return bool(_recovery_action(sample)) and not can_wait


class GpuRecord:
    """What has happened to one GPU since the node started."""

    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self.sample = GpuSample(device.index)
        self.fault: HardwareFault | None = None  # proven, and not yet passed on; it names no ranks
        self.fault_is_old = False  # the first sample showed it
        self._sampled = False
        self._errors = Increases()
        self._most_links = 0
        self._remap_failed: bool | None = None  # at the latest reading that worked
        self._link_error_at = -math.inf
        self._throttled_since = math.inf
        self._xids: dict[int, float] = {}  # when each was last seen

    def _prove(self, proof: Proof, what: str, xid: int = 0) -> None:
        if not self.fault or (xid and not self.fault.xid):  # an Xid says most
            self.fault = HardwareFault(self.device.index, proof, what, self.device.uuid, xid)
            self.fault_is_old = not (self._sampled or xid)

    def add_xid(self, xid: int, now: float) -> None:
        if catalogue.look_up_xid(xid).proves_hardware:
            self._prove("xid", catalogue.what_the_gpu_did(xid), xid)
        else:
            self._xids[xid] = now

    def add_sample(self, sample: GpuSample, now: float) -> None:
        before, self.sample = self.sample, sample
        if sample.lost and not before.lost:
            self._prove("lost", "is lost to the driver, as after a fall off the bus")
        if self._errors.add("uncorrected", sample.ecc_uncorrected):
            self._prove("ecc", "had an uncorrectable ECC error")
        if sample.remap_failed and self._remap_failed is False:
            self._prove("row_remap", "failed to remap a row of its memory")
        if _needs_recovery(sample) and not _needs_recovery(before):
            self._prove(
                "recovery_action", f"needs a {_recovery_action(sample)}, by the driver's recovery action"
            )
        self._sampled = True
        if sample.remap_failed is not None:
            self._remap_failed = sample.remap_failed
        self._errors.add("corrected", sample.ecc_corrected)
        if self._errors.add("nvlink", sample.nvlink_errors):
            self._link_error_at = now
        self._most_links = max(self._most_links, sample.nvlinks_up or 0)
        is_throttled = bool(set(_throttles(sample)) - {"power cap"})
        self._throttled_since = min(self._throttled_since, now) if is_throttled else math.inf

    @property
    def _links_down(self) -> int:
        return 0 if self.sample.nvlinks_up is None else self._most_links - self.sample.nvlinks_up

    def health(self, use: Use | None) -> GpuHealth:
        sample, errors = self.sample, self._errors.totals
        return GpuHealth(
            index=sample.index,
            ranks=use.ranks if use else (),
            assumed=bool(use and use.ranks and use.assumed),
            utilization=sample.utilization,
            memory_used=sample.memory_used,
            power=None if sample.milliwatts is None else round(sample.milliwatts / 1000),
            temperature=sample.temperature,
            throttled=_throttles(sample),
            ecc_corrected=errors.get("corrected", 0),
            ecc_uncorrected=errors.get("uncorrected", 0),
            remap_pending=sample.remap_pending,
            remap_failed=bool(sample.remap_failed),
            nvlinks_down=self._links_down,
            nvlink_errors=errors.get("nvlink", 0),
            recovery_action=_recovery_action(sample),
            lost=sample.lost,
        )

    def notices(self, use: Use | None, now: float) -> list[HealthNotice]:
        """Returns the GPU's current notices. For a GPU that the job may not use, only a fault is reported."""
        name, sample = f"GPU {self.device.index}", self.sample

        def notice(topic: Topic, what: str, xid: int = 0, urgent: bool = False) -> HealthNotice:
            subject = f"{name}, Xid {xid}" if topic == "xid" else name
            return HealthNotice(topic, subject, f"{name} {what}", use.ranks if use else (), xid, urgent)

        if self.fault:
            return [notice("unused_gpu", self.fault.what, self.fault.xid)]
        if not use:
            return []
        recent = [xid for xid, seen in self._xids.items() if now - seen < XID_RECENT]
        found = [notice("xid", catalogue.what_the_gpu_did(xid), xid) for xid in recent]
        if now - self._throttled_since >= THROTTLED_AFTER:
            heat = "" if sample.temperature is None else f" at {sample.temperature} °C"
            what = f"is throttled{heat} ({', '.join(_throttles(sample))})"
            found.append(notice("throttling", what, urgent=bool((sample.throttle or 0) & _HALVES_CLOCKS)))
        if sample.remap_failed:
            found.append(notice("row_remap", "has at some time failed to remap a row of its memory"))
        elif sample.remap_pending:
            found.append(notice("row_remap", "has a row of memory to remap at its next reset"))
        if self._links_down:
            what = f"has lost {self._links_down} of its {self._most_links} NVLinks"
            found.append(notice("nvlink", what, urgent=True))
        elif now - self._link_error_at < ERRORS_RECENT:
            found.append(notice("nvlink", f"has had NVLink errors ({self._errors.totals['nvlink']:,})"))
        return found

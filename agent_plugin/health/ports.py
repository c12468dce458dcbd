"""Reads InfiniBand and RoCE ports from sysfs."""

import glob
import math

from agent_plugin.health.counters import Increases
from agent_plugin.health.files import read_number, read_text
from elasticboard.events import HealthNotice, PortHealth

COUNTERS_EVERY = 5.0  # seconds; each read of a counter is a call to the adapter's firmware
ERRORS_RECENT = 300.0  # seconds for which a rise of an error counter is reported
IN_USE_FROM = 10**6  # bytes sent; the subnet manager's questions alone come to far less
# Congestion, as in port_xmit_wait, is no error. The last two are the vendor's, and may be missing.
ERROR_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
)


class Port:
    """One port, and what has happened to it since the node started."""

    def __init__(self, folder: str) -> None:
        *_, device, _, number = folder.split("/")
        self.name = f"{device}:{number}"
        self.state = ""
        self.was_active = False  # ports that nobody uses are often down
        self._folder = folder
        self._rate: int | None = None
        self._best_rate = 0
        self._errors = Increases()
        self._traffic = Increases()
        self._is_idle = False  # it is known to have sent next to nothing
        self._counted_at = self._error_at = self._downed_at = -math.inf

    def read(self, now: float) -> None:
        before = self.state
        self.state = read_text(f"{self._folder}/state").rpartition(" ")[2] or "UNKNOWN"  # "4: ACTIVE"
        self.was_active = self.was_active or self.state == "ACTIVE"
        if self.was_active and (self.state != before or now - self._counted_at >= COUNTERS_EVERY):
            self._counted_at = now
            self._read_counters(now)

    def _read_counters(self, now: float) -> None:
        rate = read_text(f"{self._folder}/rate").partition(" ")[0].partition(".")[0]  # "400 Gb/sec (4X NDR)"
        self._rate = int(rate) if rate.isdecimal() and self.state == "ACTIVE" else None
        self._best_rate = max(self._best_rate, self._rate or 0)
        for path in ERROR_COUNTERS:
            counter = path.partition("/")[2]
            if self._errors.add(counter, read_number(f"{self._folder}/{path}")):
                self._error_at = now
                if counter == "link_downed":
                    self._downed_at = now
        if (words := read_number(f"{self._folder}/counters/port_xmit_data")) is not None:
            self._traffic.add("sent", 4 * words)
            self._is_idle = self._traffic.totals.get("sent", 0) < IN_USE_FROM

    def health(self) -> PortHealth:
        return PortHealth(self.name, self.state, self._rate, dict(self._errors.totals))

    def notices(self, now: float) -> list[HealthNotice]:
        """Returns the port's current notices.

        A few errors are normal on any link. A notice is urgent only if a port in use goes down or slows.
        """
        name, in_use = f"InfiniBand port {self.name}", not self._is_idle
        if self.state != "ACTIVE":
            text = f"{name} went down (state {self.state}{'' if in_use else '; it had sent no data'})"
            return [HealthNotice("port_down", self.name, text, urgent=in_use)]
        found = []
        if has_slowed := bool(self._rate and self._rate < self._best_rate):
            found.append(f"has slowed from {self._best_rate} to {self._rate} Gb/s")
        if now - self._error_at < ERRORS_RECENT:
            counts = ", ".join(f"{counter} +{count:,}" for counter, count in self._errors.totals.items())
            found.append(f"has had errors ({counts})")
        if not found:
            return []
        urgent = in_use and (has_slowed or now - self._downed_at < ERRORS_RECENT)
        return [HealthNotice("port_errors", self.name, f"{name} {' and '.join(found)}", urgent=urgent)]


def find_ports(root: str) -> list[Port]:
    return [
        Port(folder) for folder in sorted(glob.glob(f"{glob.escape(root)}/sys/class/infiniband/*/ports/*"))
    ]

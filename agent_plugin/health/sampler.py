"""Reads NVML in a child process, since any of its calls may hang. `driver.py` starts this.

It runs as a script and imports only the standard library and pynvml. It writes lines of JSON to stdout, which
`driver.py` defines. Each line on stdin asks for a new sample: a number, and `vitals` or `memory`.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this file's folder, whose modules must not hide others

import ctypes
import json
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

FAULT_CHECK_EVERY = 0.3  # seconds between looks at what proves a fault
FIGURES_EVERY = 1.7  # seconds between looks at use, memory, power, temperature and throttling
LINKS_EVERY = 10.0  # seconds between looks at NVLinks and processes, which take dozens of calls
XID_WAIT = 0.25  # seconds of one wait for an Xid
XID_LEAD = 0.06  # seconds for which other news waits, so that the Xid that explains it is told first

PR_SET_PDEATHSIG = 1
XID_EVENT = 0x8
RECOVERY_ACTION_FIELD = 230
MAX_LINKS = 36
# Errors in receiving, and recoveries, of one link from NVLink 5 on; replays and recoveries of all before it.
LINK_ERROR_FIELDS = (208, 215)
OLD_LINK_ERROR_FIELDS = (52, 59)
NEVER_WORKS = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by `valueType`


class Output:
    """Writes to the agent, from any thread."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a library prints must not get between the lines
        self._lock = threading.Lock()

    def send(self, kind: str, **fields: object) -> None:
        with self._lock:
            self._file.write(json.dumps({"type": kind, **fields}).encode() + b"\n")
            self._file.flush()


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Gpu:
    """Reads one GPU into `sample`. A figure that cannot be read is None."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.sample: dict[str, Any] = {"index": index}
        self.handle: Any = None
        self.is_forbidden = False  # it belongs to another cgroup, so CUDA does not count it either
        self._unsupported: set[str] = set()
        self._links = 0  # the most whose state could be read
        try:
            self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            self.is_forbidden = error.value == nvml.NVML_ERROR_NO_PERMISSION
            self.sample["lost"] = error.value == nvml.NVML_ERROR_GPU_IS_LOST
            self.sample["open_error"] = str(error)

    def _note(self, code: int) -> None:
        if code == nvml.NVML_ERROR_GPU_IS_LOST:
            self.sample["lost"] = True
        elif code == nvml.NVML_ERROR_RESET_REQUIRED:
            self.sample["reset_required"] = True

    def call(self, name: str, *arguments: object) -> Any:
        """Returns what `nvmlDevice<name>` does, or None."""
        function = getattr(nvml, f"nvmlDevice{name}", None)
        if not function or self.handle is None or name in self._unsupported:
            return None
        try:
            return function(self.handle, *arguments)
        except nvml.NVMLError as error:
            self._note(error.value)
            if error.value in NEVER_WORKS and not arguments:
                self._unsupported.add(name)
        except Exception:  # pynvml has other errors for a driver that is older than itself
            self._unsupported.add(name)
        return None

    def _fields(self, wanted: list[Any]) -> list[Any]:
        """Returns the fields that could be read. Each has a return code of its own."""
        fields = self.call("GetFieldValues", wanted) or ()
        for field in fields:
            self._note(field.nvmlReturn)
        return [field for field in fields if field.nvmlReturn == nvml.NVML_SUCCESS]

    def describe(self) -> dict[str, object]:
        memory = self.call("GetMemoryInfo")
        limit = self.call("GetEnforcedPowerLimit") or self.call("GetPowerManagementLimit")
        return {
            "index": self.index,
            "uuid": self.call("GetUUID") or "",
            "name": self.call("GetName") or "",
            "memory": memory.total if memory else None,
            "power_limit": round(limit / 1000) if limit else None,
        }

    def listen(self, events: Any) -> None:
        supported = self.call("GetSupportedEventTypes")
        if supported is None or supported & XID_EVENT:
            self.call("RegisterEvents", XID_EVENT, events)

    def read_vitals(self) -> None:
        actions = self._fields([RECOVERY_ACTION_FIELD])
        rows = self.call("GetRemappedRows")
        self.sample.update(
            recovery_action=actions[0].value.uiVal if actions else 0,
            ecc_uncorrected=self._ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            remap_pending=bool(rows and rows[2]),
            remap_failed=bool(rows[3]) if rows else None,
        )
        if not (actions or rows):  # any call that the library has can tell that the GPU is lost
            self._temperature()

    def _ecc_errors(self, kind: int) -> Any:
        return self.call("GetTotalEccErrors", kind, nvml.NVML_VOLATILE_ECC)

    def _temperature(self) -> Any:
        degrees = self.call("GetTemperature", nvml.NVML_TEMPERATURE_GPU)
        return self.call("GetTemperatureV", nvml.NVML_TEMPERATURE_GPU) if degrees is None else degrees

    def check_for_return(self) -> None:
        """Checks whether a GPU that was lost or needed a reset works again."""
        if self.handle is not None and (self.sample.get("lost") or self.sample.get("reset_required")):
            self.sample.update(lost=False, reset_required=False)
            self.read_vitals()

    def read_figures(self) -> None:
        rates, memory = self.call("GetUtilizationRates"), self.call("GetMemoryInfo")
        reasons = self.call("GetCurrentClocksEventReasons")
        self.sample.update(
            utilization=rates.gpu if rates else None,
            memory_used=memory.used if memory else None,
            milliwatts=self.call("GetPowerUsage"),
            temperature=self._temperature(),
            throttle=self.call("GetCurrentClocksThrottleReasons") if reasons is None else reasons,
            ecc_corrected=self._ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        )

    def read_processes(self) -> None:
        processes = self.call("GetComputeRunningProcesses")
        self.sample["processes"] = [(process.pid, process.usedGpuMemory or 0) for process in processes or ()]

    def read_links(self) -> None:
        states: list[int] = []
        while len(states) < MAX_LINKS and (state := self.call("GetNvLinkState", len(states))) is not None:
            states.append(state)
        if not states or len(states) < self._links:  # a call that fails says nothing of the later links
            return
        self._links = len(states)
        wanted = [(field, link) for link in range(len(states)) for field in LINK_ERROR_FIELDS]
        fields = self._fields(wanted) or self._fields(list(OLD_LINK_ERROR_FIELDS))
        known = [field for field in fields if field.valueType < len(_VALUE_MEMBERS)]
        counts = [int(getattr(field.value, _VALUE_MEMBERS[field.valueType])) for field in known]
        self.sample.update(nvlinks_up=sum(map(bool, states)), nvlink_errors=sum(counts) if counts else None)


def _or_none(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except nvml.NVMLError:
        return None


def relay_xids(events: Any, gpus: list[Gpu], output: Output) -> None:
    """Reports each Xid. This has a thread of its own, since NVML's other calls tend to hang on an Xid."""
    by_address = {_address(gpu.handle): gpu.index for gpu in gpus if gpu.handle is not None}
    while True:
        began = time.monotonic()
        try:
            event = nvml.nvmlEventSetWait_v2(events, int(XID_WAIT * 1000))
        except nvml.NVMLError as error:
            if error.value in NEVER_WORKS:
                return
            if (waited := time.monotonic() - began) < XID_WAIT / 2:  # a wait that fails at once must not spin
                time.sleep(XID_WAIT - waited)
            continue
        index = by_address.get(_address(event.device))
        if event.eventType & XID_EVENT and index is not None:
            output.send("xid", gpu=index, xid=event.eventData)
        time.sleep(0.005)  # a storm of events must not take a core


def sample_for_ever(gpus: list[Gpu], output: Output) -> None:
    def send(answers: int = 0) -> None:
        output.send("sample", gpus=[gpu.sample for gpu in gpus], answers=answers)

    figures_due = links_due = 0.0
    words: list[bytes] = []
    while True:
        now, is_first = time.monotonic(), not figures_due
        wants_figures = now >= figures_due or b"memory" in words
        for gpu in gpus:
            before = dict(gpu.sample)
            gpu.read_vitals()
            if gpu.sample != before and not is_first:  # told at once, as the next GPU's calls may hang
                time.sleep(XID_LEAD)
                send()
        for gpu in gpus:
            if wants_figures:
                gpu.check_for_return()
                gpu.read_figures()
            if now >= links_due or b"memory" in words:
                gpu.read_processes()
            if now >= links_due:
                gpu.read_links()
        if wants_figures or words:
            send(answers=int(words[-2]) if words else 0)
        if wants_figures:
            figures_due = now + FIGURES_EVERY
        if now >= links_due:
            links_due = now + LINKS_EVERY
        words = []
        if select.select([0], [], [], FAULT_CHECK_EVERY)[0] and not (words := os.read(0, 65_536).split()):
            return


def _end_with_parent(parent: int) -> None:
    """Has the kernel kill this process when the agent ends, even inside a call that hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def main() -> None:
    _end_with_parent(int(sys.argv[1]))
    output = Output()
    try:
        nvml.nvmlInit()
        gpus = [gpu for gpu in map(Gpu, range(nvml.nvmlDeviceGetCount())) if not gpu.is_forbidden]
    except nvml.NVMLError as error:
        no_driver = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        output.send("absent", error="" if no_driver else _or_none(error.__str__) or f"error {error.value}")
        return
    if not gpus:
        output.send("absent")
        return
    events = _or_none(nvml.nvmlEventSetCreate)
    if events is not None:  # before anything else: earlier Xids are not delivered
        for gpu in gpus:
            gpu.listen(events)
    driver = _or_none(nvml.nvmlSystemGetDriverVersion) or ""
    output.send("found", gpus=[gpu.describe() for gpu in gpus], driver=driver)
    if events is not None:
        threading.Thread(target=relay_xids, args=(events, gpus, output), daemon=True).start()
    sample_for_ever(gpus, output)


if __name__ == "__main__":
    main()
    os._exit(0)  # the library's destructors may hang too

"""When the rendezvous store counts as lost, and how a round ends without it."""

import time

from msgspec.structs import replace

from agent_plugin.membership.decision import Cause, Decision, Report, decide
from agent_plugin.membership.link import Link
from agent_plugin.membership.session import Session
from agent_plugin.membership.timing import Timing
from elasticboard.events import NodeLost
from elasticboard.log import Recorder

PAUSE_NOTICED = 2.0  # seconds; a longer gap between two looks means that this node was frozen


class Outage:
    def __init__(self, timing: Timing, recorder: Recorder) -> None:
        self._timing = timing
        self._recorder = recorder
        self._looked = time.monotonic()
        self.lasted = 0.0  # seconds without an answer
        self.was_frozen = False  # this node, for so long that the job may have ended without it

    def look(self, link: Link | None) -> str:
        """Why the store counts as lost, if it does. Must be called several times a second."""
        now = time.monotonic()
        paused, self._looked = now - self._looked, now
        if not link:
            return ""
        late = now - link.heard > 2 * self._timing.idle_poll + 1
        self.was_frozen |= late and paused > self._timing.silence
        self.lasted = self.lasted + min(paused, PAUSE_NOTICED) if late else 0.0
        return link.broken or (
            f"no answer for {self.lasted:.0f} s" if self.lasted > self._timing.silence else ""
        )

    def decide_alone(self, session: Session, trouble: str, broken: bool) -> Decision | None:
        """None while a store that lives elsewhere may answer again: the workers do not need it."""
        told, hopeless = session.roster, self.lasted > self._timing.join
        reports = [Report(name) for name in (told.nodes if told else session.seats.ids)]
        reports[session.rank] = session.own_report or Report(session.node)
        host = told.store_host if told and told.store_host != session.rank else None
        if told and host is not None:
            cause = Cause("node_lost")
            reports[host] = Report(told.nodes[host], "lost", f"it hosts the rendezvous, and {trouble}")
            self._recorder.emit(
                NodeLost(told.nodes[host], told.pids[host], reports[host].detail, self.lasted)
            )
        elif session.cause or not told or broken or hopeless:
            cause = session.cause or Cause("node_lost")
            if session.finished and not session.cause and hopeless:
                cause = Cause(
                    "finished", "Its own workers have succeeded; the others cannot be asked", "succeed"
                )
            elif cause.reason in ("node_lost", "worker_failed") and not reports[session.rank].primary:
                # Connection errors in this node's workers are then more of the same, and cost no restart.
                cause = Cause("node_lost", f"The rendezvous store was lost: {trouble}")
        else:
            return None
        return replace(decide(cause, reports, told.budget if told else None), alone=True)

"""Defines the records of the alerts that a job's own processes have sent. No record holds a URL."""

from typing import Literal

from elasticboard.events.base import Event, Value
from elasticboard.events.findings import Severity
from elasticboard.events.text import plural

Occasion = Literal["incident", "repeated", "resolved", "ended", "test"]


class Trouble(Value, frozen=True):
    """The part of a finding that is needed to avoid a second alert on it."""

    subject: str  # equal for the same trouble in another round
    round: int
    severity: Severity
    summary: str


class AlertsEnabled(Event, frozen=True):
    """This process was given receivers, so `elasticboard alerts` need not send them the same again."""

    receivers: tuple[str, ...]  # fingerprints of 16 bits

    def describe(self) -> str:
        return f"Alerts go to {plural(len(self.receivers), 'receiver')}"


class AlertSent(Event, frozen=True):
    """A message was handed over for delivery. The next leader reads these, and so repeats none."""

    occasion: Occasion
    at: float  # when it was decided on
    troubles: tuple[Trouble, ...] = ()

    def describe(self) -> str:
        about = "; ".join(trouble.subject for trouble in self.troubles)
        return f"Alert: {self.occasion}" + (f" ({about})" if about else "")


class AlertFailed(Event, frozen=True):
    """A message was given up on."""

    receiver: str  # its fingerprint
    detail: str

    def describe(self) -> str:
        return self.detail

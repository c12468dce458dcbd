"""Sends messages on threads of their own, so that nobody waits for a receiver."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from elasticboard.alerts.messages import Message
from elasticboard.alerts.receivers import Receiver
from elasticboard.events.text import format_duration, plural

BACKOFF = (1.0, 4.0, 15.0, 40.0)  # seconds before each further try; rate limits are mostly by the minute
HURRIED_BACKOFF = 0.5  # seconds, once the process is exiting
MAX_RETRY_AFTER = 300.0  # seconds; a receiver that asks for more is not tried again with that message
MAX_WAITING = 100  # messages for one receiver; beyond that the oldest is dropped
EXIT_WAIT = 5.0  # seconds by which receivers may hold up an exit

# Gets a receiver, a sentence for the user, and whether a message has been given up on.
Report = Callable[[Receiver, str, bool], None]


class _Outbox:
    """The messages for one receiver, which go out in order."""

    def __init__(self, receiver: Receiver, report: Report) -> None:
        self._receiver = receiver
        self._report = report
        self._waiting: deque[Message] = deque()
        self._unsettled = 0  # waiting or on their way
        self._hurried = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="elasticboard-alert", daemon=True).start()

    def put(self, message: Message) -> None:
        with self._changed:
            self._waiting.append(message)
            full = len(self._waiting) > MAX_WAITING
            if full:
                self._waiting.popleft()
            else:
                self._unsettled += 1
            self._changed.notify_all()
        if full:
            self._report(self._receiver, f"Dropped a message: too many wait for the {self._receiver}.", True)

    def hurry(self) -> None:
        with self._changed:
            self._hurried = True
            self._changed.notify_all()

    def wait(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unsettled, deadline - time.monotonic())

    def overtake(self) -> None:
        """Sends the newest message now, without waiting for the one that is stuck."""
        with self._changed:
            if self._waiting:
                threading.Thread(target=self._deliver, args=(self._waiting.pop(),), daemon=True).start()

    def give_up(self) -> None:
        with self._changed:
            self._waiting.clear()
            left = plural(self._unsettled, "message") if self._unsettled else ""
        if left:
            self._report(self._receiver, f"Exiting with {left} not confirmed by the {self._receiver}.", True)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._hurried)
                if not self._waiting:
                    return
                message = self._waiting.popleft()
            self._deliver(message)

    def _deliver(self, message: Message) -> None:
        receiver, tries = self._receiver, 0
        while failure := receiver.send(message):
            tries += 1
            if tries > len(BACKOFF) or not failure.may_pass or failure.retry_after > MAX_RETRY_AFTER:
                after = f" after {tries} tries" if tries > 1 else ""
                self._report(
                    receiver, f"Gave up on a message to the {receiver}{after}: {failure.reason}.", True
                )
                break
            if tries == 1:
                wait = format_duration(max(BACKOFF[0], failure.retry_after))
                again = f"Trying again in {wait}, up to {len(BACKOFF)} times."
                self._report(receiver, f"Cannot send to the {receiver}: {failure.reason}. {again}", False)
            self._pause(BACKOFF[tries - 1], at_least=failure.retry_after)
        with self._changed:
            self._unsettled -= 1
            self._changed.notify_all()

    def _pause(self, seconds: float, at_least: float) -> None:
        earliest = time.monotonic() + max(at_least, min(seconds, HURRIED_BACKOFF))
        with self._changed:
            self._changed.wait_for(lambda: self._hurried, seconds)
        time.sleep(max(0.0, earliest - time.monotonic()))


class Courier:
    """Delivers messages with a bounded number of tries. One receiver never holds up another."""

    def __init__(self, receivers: Iterable[Receiver], report: Report) -> None:
        self._outboxes = {receiver: _Outbox(receiver, report) for receiver in receivers}

    def send(self, message: Message, to: Iterable[Receiver] | None = None) -> None:
        """Queues a message for these receivers, by default for all, and returns at once."""
        for receiver in self._outboxes if to is None else to:
            self._outboxes[receiver].put(message)

    def close(self, timeout: float = EXIT_WAIT) -> None:
        """Waits up to `timeout` seconds for the queued messages. After half, the newest goes first."""
        began, outboxes = time.monotonic(), self._outboxes.values()
        for outbox in outboxes:
            outbox.hurry()
        for outbox in outboxes:
            outbox.wait(began + timeout / 2)
            outbox.overtake()
        for outbox in outboxes:
            outbox.wait(began + timeout)
            outbox.give_up()

"""Parses Python tracebacks whose lines may be interleaved, prefixed or stripped of their indentation."""

import functools
import re
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from elasticboard.events import Error, Frame
from elasticboard.importers.frames import MAX_FRAMES, frame
from elasticboard.importers.text.attempts import Origin, Raised

HEADER = "Traceback (most recent call last)"
MAX_MESSAGE = 1_000  # characters
MAX_CAUSES = 4
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:, in ?(\S*))?')
_EXCEPTION = re.compile(r"((?:[\w<>]{1,80}\.){0,12})([A-Za-z_]\w{0,80})(?::(?: +(.*))?)?$")
_USUAL_NAME = re.compile(r"[A-Z]\w*(Error|Exception|Interrupt|Exit|Iteration)$|Exception$")
_FIRST_NAME = re.compile(r"(?:\w{0,80}\.){0,24}([A-Z]\w{0,80}?(?:Error|Exception|Interrupt))")
_OTHER_NAMES = re.compile(r"[\w.]{1,400}(?:Error|Exception)(?:: ){2,}")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_HARMLESS = ("Exception ignored", "Exception in thread", "--- Logging error", "Error in atexit")
_MORE_OF_MESSAGE = re.compile(r"Original exception|Last error:|nccl[A-Z]\w+:|\[[^\]]{0,200}gloo/")


@functools.lru_cache(maxsize=256)
def _shared(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Returns an equal tuple that was seen before, to save memory: most ranks fail at the same place."""
    return frames


def continue_message(raised: Raised, text: str) -> None:
    """Adds a line to the error's message, if it is one of those with which NCCL and gloo go on."""
    error = raised.error
    if _MORE_OF_MESSAGE.match(text.lstrip()) or error.message.endswith("\nLast error:"):
        raised.error = replace(error, message=f"{error.message}\n{text.strip()}"[:MAX_MESSAGE])


def _run_together(text: str) -> tuple[str, str, int] | None:
    """Returns the name, the message and the number of exceptions that processes have printed at once.

    Python writes the name, the colon and the message separately: `KeyErrorKeyError: : 'a''a'`.
    """
    first = _FIRST_NAME.match(text)
    if not first:
        return None
    name = first[1]
    if (others := _OTHER_NAMES.match(text, first.end())) and name not in others[0]:
        return name, text[others.end() :], 1
    pieces = text[first.end() :].split(name)
    messages = {_without_repeats(piece.strip(": ")) for piece in pieces} - {""}
    if len(pieces) < 2 or (pieces[0].strip(": ") and len(messages) > 1):  # one, which may quote another
        return None
    return name, min(messages, key=len, default=""), len(pieces)


def _without_repeats(text: str) -> str:
    """Returns `ab` for `ababab`."""
    return text[: (text + text).find(text, 1)]


@dataclass(slots=True)
class Tracebacks:
    """Parses the tracebacks in one stream of lines.

    An exception is changed in place while its message and its causes come in.
    """

    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))  # outermost first
    open: int = 0  # headers that await their exception; more than one where processes share the stream
    mixed: int = 0
    indent: int = 0
    lead: re.Pattern[str] | None = None  # an unknown prefix, learnt from the header
    last_line: int = 0  # the line of its latest part
    wants_source: bool = False
    link: str = ""  # how the next traceback relates to the last: "chained", "original" or "harmless"
    in_harmless: bool = False  # the last traceback was harmless, and so is what is chained to it
    last: Raised | None = None

    def _begin(self, lead: str, origin: Origin) -> None:
        if self.open and origin.line - self.last_line <= 1 and len(self.frames) < 3:
            self.mixed = self.open = self.open + 1
            return
        self.frames.clear()
        self.open, self.mixed, self.indent = 1, 0, len(lead) - len(lead.lstrip())
        self.link = "original" if lead.strip() == "Original" else self.link
        shape = re.sub(r"\d+", r"\\d+(?!\\d)", re.escape(lead[:200]))
        self.lead = re.compile(shape) if lead.strip() else None

    def _stack(self) -> tuple[Frame, ...]:
        """Returns the frames, innermost first.

        Interleaved tracebacks give frames only if they are all the same.
        """
        if not self.mixed:
            return _shared(tuple(reversed(self.frames)))
        counts = Counter(replace(item, source="") for item in self.frames)
        return () if any(count % self.mixed for count in counts.values()) else tuple(reversed(counts))

    def _end(self, error: Error, origin: Origin, together: int = 1) -> Raised | None:
        link, last, self.link = self.link, self.last, ""
        self.open = max(0, self.open - together)
        if last and link == "original":  # a DataLoader's worker
            last.error = replace(last.error, causes=(error,))
        elif last and link == "chained":
            causes = (replace(last.error, causes=()), *last.error.causes)
            last.error, last.origin = replace(error, causes=causes[-MAX_CAUSES:]), origin
            return last
        elif link == "harmless":
            self.in_harmless = True
            if error.type == "SignalException":  # the logger has swallowed it, but the signal came
                return Raised(origin, error)
        else:
            self.last, self.in_harmless = Raised(origin, error, together=together), False
            self.last.count = together
            return self.last
        return None

    def _inside(self, text: str, origin: Origin) -> Raised | None:
        if self.lead and (lead := self.lead.match(text)):
            text = text[lead.end() :]
        body, indent = text.lstrip(), len(text) - len(text.lstrip())
        if place := _FRAME.search(body):
            self.frames.append(frame(place[1], int(place[2]), place[3] or "<module>"))
            self.last_line, self.wants_source = origin.line, True
            return None
        if run_together := _run_together(body):
            name, message, count = run_together
            self.last_line = origin.line
            return self._end(Error(name, message[:MAX_MESSAGE], self._stack()), origin, count)
        if (named := _EXCEPTION.match(body)) and (self.frames or _USUAL_NAME.match(named[2])):
            usual = _USUAL_NAME.match(named[2]) and (
                ":" in body or indent <= self.indent or not self.wants_source
            )
            # Any other name must stand where only an exception does: unindented, right after the frames.
            placed = indent <= self.indent and origin.line - self.last_line <= 1 and not self.wants_source
            if usual or (placed and (named[1] or re.match(r"[A-Z]+[a-z]", named[2]))):
                self.last_line = origin.line
                return self._end(Error(named[2], (named[3] or "")[:MAX_MESSAGE], self._stack()), origin)
        if self.wants_source and self.frames and (indent > self.indent or origin.line - self.last_line <= 1):
            self.frames[-1] = replace(self.frames[-1], source=body[:200])
            self.last_line, self.wants_source = origin.line, False
        elif indent > self.indent:
            self.last_line = origin.line
        return None

    def feed(self, text: str, origin: Origin) -> Raised | None:
        """Takes a line, and returns the exception that it completes, if any."""
        if (start := text.find(HEADER)) >= 0:
            self._begin(text[:start], origin)
            self.last_line = origin.line
        elif self.open:
            return self._inside(text, origin)
        elif any(words in text for words in _CHAINED):
            self.link = "harmless" if self.in_harmless else "chained"
        elif text.lstrip().startswith(_HARMLESS):
            self.link = "harmless"
        elif self.last and self.last.together > 1 and not self.last.error.message:
            if origin.line - self.last_line <= self.last.together:  # a line feed came before the message
                self.last.error = replace(
                    self.last.error, message=_without_repeats(text.strip(": "))[:MAX_MESSAGE]
                )
        elif self.last:
            continue_message(self.last, text)
        return None

"""The TCP ports that an agent listens on: any free ones, or those of --port-range."""

import argparse
import errno
import random
import re
import socket

MIN_PORTS = 5  # three that an agent keeps, and two for the workers' stores of successive rounds


def parse_range(text: str) -> range:
    """Parses FIRST-LAST, for argparse."""
    found = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not found or not 0 < int(found[1]) <= int(found[2]) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of ports, such as 29410-29429")
    numbers = range(int(found[1]), int(found[2]) + 1)
    if len(numbers) < MIN_PORTS:
        raise argparse.ArgumentTypeError(f"{text} is too small: each agent needs {MIN_PORTS} ports")
    return numbers


class Ports:
    """Opens listening sockets, on the ports of a range in turn or else on any that the kernel picks."""

    def __init__(self, allowed: range | None = None, reserved: int | None = None) -> None:
        """Takes the range of ports. `reserved` is the rendezvous's, which stays free for its next host."""
        self._allowed = allowed
        self._numbers = [number for number in allowed if number != reserved] if allowed else [0]
        # An agent that is started again should not answer on the ports that its peers knew it by.
        self._next = random.SystemRandom().randrange(len(self._numbers))

    @property
    def is_limited(self) -> bool:
        return self._allowed is not None

    def listen(self, host: str | None, backlog: int | None = None) -> socket.socket:
        """Returns a socket that listens at this host's address, or with None at all of this machine's."""
        if host is None:
            both = socket.has_dualstack_ipv6()
            family, address = socket.AF_INET6 if both else socket.AF_INET, ""
        else:
            family, *_, found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            both, address = False, str(found[0])
        for _ in self._numbers:
            self._next = (self._next + 1) % len(self._numbers)
            place = (address, self._numbers[self._next])
            try:
                return socket.create_server(place, family=family, backlog=backlog, dualstack_ipv6=both)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not self._allowed:
                    raise
        assert self._allowed
        raise OSError(
            f"Every port of --port-range={self._allowed[0]}-{self._allowed[-1]} is in use on this host. "
            f"Allow {MIN_PORTS} for each agent that runs on it."
        )

    def free_port(self) -> int:
        """Returns a port on which another process can listen next."""
        with self.listen(None) as listener:
            return int(listener.getsockname()[1])


ANY_PORTS = Ports()

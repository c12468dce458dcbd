"""Keeps file descriptors safe in a process whose script may close any of them and reuse its number."""

from fcntl import F_DUPFD_CLOEXEC, fcntl
from os import O_APPEND, O_CREAT, O_WRONLY, close, fstat, sysconf
from os import open as open_file

FROM_TOP = 64  # numbers below the limit, or below 1,024, that a script is least likely to reach


class Descriptor:
    """Takes over an open file and moves it to a high number, which leaves the low ones to the script."""

    def __init__(self, number: int) -> None:
        try:
            self.number = fcntl(number, F_DUPFD_CLOEXEC, min(sysconf("SC_OPEN_MAX"), 1024) - FROM_TOP)
        except OSError:
            self.number = number
        else:
            close(number)
        status = fstat(self.number)
        self._identity = status.st_dev, status.st_ino

    @classmethod
    def appending(cls, path: str) -> "Descriptor":
        return cls(open_file(path, O_WRONLY | O_CREAT | O_APPEND, 0o600))

    def is_ours(self) -> bool:
        """Whether the number still stands for the file that was taken over."""
        try:
            status = fstat(self.number)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == self._identity

    def is_readable_by_path(self) -> bool:
        """Whether the monitor would see what is written: the file is neither closed nor deleted."""
        return self.is_ours() and fstat(self.number).st_nlink > 0

    def close(self) -> None:
        if self.is_ours():
            close(self.number)
        self._identity = -1, -1

"""Runs the watched command, and passes its stdio, signals and exit code through unchanged."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from agent_plugin.observer.errors import CannotObserve

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
RELAYED = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
SPREAD = 0.1  # seconds in which a signal that is sent to many processes reaches them all


class _SignalCanary:
    """An idle process in our group. If a signal kills it too, the command has had that signal already.

    A terminal, `timeout` and Slurm signal everyone, and to many programs a second Ctrl-C means "abort".
    """

    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; read -r line", "elasticboard-witness"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def died_of(self, number: int) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._shell.wait(SPREAD) == -number
        return False

    def close(self) -> None:
        self._shell.kill()
        self._shell.communicate()


class Relay:
    """Runs the command, and forwards each signal that it has not received by itself."""

    def __init__(self, on_ending: Callable[[signal.Signals], None]) -> None:
        self._on_ending = on_ending
        self._canary = _SignalCanary()
        # A handler would not do: when another thread takes the signal, the main one goes on waiting.
        self._received, sink = os.pipe()
        os.set_blocking(sink, False)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        for number in RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup; the command inherits that
                signal.signal(number, self._note)

    def run(self, words: list[str], environment: dict[str, str]) -> tuple[int, int]:
        """Runs the command to its end, and returns its pid and return code."""
        try:
            command = subprocess.Popen(words, env=environment, close_fds=False)  # MPI passes descriptors
        except OSError as error:
            raise CannotObserve(f"Cannot run {words[0]}: {error.strerror}.", 126) from None
        threading.Thread(
            target=self._pass_on, args=(command,), name="elasticboard-relay", daemon=True
        ).start()
        return command.pid, command.wait()

    def _note(self, number: int, frame: object = None) -> None:
        if number in ENDING:
            self._on_ending(signal.Signals(number))

    def _pass_on(self, command: "subprocess.Popen[bytes]") -> None:
        while True:
            [number] = os.read(self._received, 1)
            self._note(number)
            with contextlib.suppress(OSError):
                if not self._canary.died_of(number) or os.getpgid(command.pid) != os.getpgrp():
                    command.send_signal(number)
                self._canary.close()
                self._canary = _SignalCanary()


def exit_like(returncode: int) -> NoReturn:
    """Ends this process with the command's exit code or signal.

    It waits for no thread, since one may be stuck in a mount that never answers.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core that matters is the command's
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    os._exit(returncode if returncode >= 0 else 128 - returncode)

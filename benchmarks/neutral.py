"""Takes the recording machine out of a log: its folders, its host name and its user's name."""

import getpass
import os
import re
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from elasticboard.events import Record
from elasticboard.events.codec import decode, encode

HOST = "host"
USER = "user"
PYTHON = "/opt/python/lib/python3"
# Where people keep checkouts, environments and temporary files.
_PRIVATE_PATH = re.compile(r"(?<![\w.-])/(home|Users|root|tmp|var|mnt|work)\b\S*|\S*\.(pyenv|venv)\b\S*")
_HOST_FIELD = re.compile(r'"host":"([^"]*)"')
_INDUCTOR_CACHE = re.compile(r"/torchinductor_([\w.-]+)")


@dataclass(frozen=True)
class Machine:
    folders: dict[str, str]  # a real folder, and the one that stands for it
    host: str
    user: str

    @classmethod
    def here(cls) -> "Machine":
        stand_ins = [
            (Path.home(), f"/{USER}"),
            (tempfile.gettempdir(), "/scratch"),
            ("/tmp", "/scratch"),
            (Path(__file__).parents[1], "/project"),
            (sys.prefix, "/opt/env"),
            (sysconfig.get_path("stdlib"), f"{PYTHON}.{sys.version_info.minor}"),
            (sysconfig.get_config_var("BINDIR"), "/opt/python/bin"),
        ]
        folders = {
            spelling: stand_in
            for real, stand_in in stand_ins
            for spelling in (os.path.abspath(real), os.path.realpath(real))
            if spelling != "/"
        }
        return cls(folders, socket.gethostname(), getpass.getuser())

    @cached_property
    def _folder(self) -> re.Pattern[str]:
        longest_first = sorted(self.folders, key=len, reverse=True)
        return re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, longest_first))})(?![\w-])")

    def neutral_text(self, text: str) -> str:
        text = self._folder.sub(lambda match: self.folders[match[0]], text)
        text = re.sub(rf"(?<![\w-]){re.escape(self.host)}(?![a-zA-Z0-9-])", HOST, text)
        # A user's name may be an ordinary word, such as "root", so it is replaced only where it is a name.
        user = re.escape(self.user)
        return re.sub(rf"(?<=torchinductor_){user}\b|(?<=pytest-of-){user}\b|\b{user}(?=@)", USER, text)

    def _neutral_value(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: item if key == "kind" else self._neutral_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._neutral_value(item) for item in value]
        return self.neutral_text(value) if isinstance(value, str) else value

    def neutral(self, record: Record) -> Record:
        [changed] = decode(encode(self._neutral_value(msgspec.json.decode(encode(record)))))
        return changed


def traces(log: str) -> Iterator[str]:
    """Finds what still tells of some machine in a log's JSON text, whichever machine wrote it."""
    unescaped = log.replace("\\n", " ").replace("\\t", " ").replace('\\"', " ").replace('"', " ")
    yield from (match[0] for match in _PRIVATE_PATH.finditer(unescaped))
    yield from (host for host in _HOST_FIELD.findall(log) if host != HOST)
    yield from (user for user in _INDUCTOR_CACHE.findall(log) if user != USER)

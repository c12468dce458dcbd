"""What travels to the pods in the job's Secret: the script, its files, and secret variables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from elasticboard.etcd.address import VARIABLES
from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.kube.pods import as_text
from elasticboard.launcher.scheduler import Refused
from elasticboard.log import open_log

FILES_FOLDER = "/run/elasticboard/files"
MOST_BYTES = 2**20  # Kubernetes's limit for a Secret
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK|ALERT)(_|$)", re.I)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


@dataclass
class Payload:
    """The contents of the Secret `name`."""

    name: str
    values: dict[str, bytes] = field(default_factory=dict)  # by key
    paths: dict[str, str] = field(default_factory=dict)  # of the keys that are files, below FILES_FOLDER

    def _add(self, key: str, value: bytes, what: str) -> None:
        self.values[key] = value
        if sum(map(len, self.values.values())) > MOST_BYTES:
            raise Refused(
                f"With {what}, the files for the pods exceed 1 MiB, which is all that a Secret holds. Put "
                "large files and data into the image or onto a volume."
            )

    def add_file(self, path: str, content: bytes) -> str:
        """Adds a file, and returns where the pods find it."""
        if path not in self.paths.values():
            key = f"file.{len(self.paths)}"  # a key can hold few of the characters that a path can
            self.paths[key] = path
            self._add(key, content, path)
        return f"{FILES_FOLDER}/{path}"

    def add_local_files(self, names: Sequence[str | os.PathLike[str]], base: Path) -> None:
        """Adds files and folders, each at the place that it has relative to `base`."""
        for name in names:
            top = Path(os.path.abspath(os.path.expanduser(name)))
            if not top.is_relative_to(base):
                raise Refused(f"{top} cannot be sent to the pods, because it is not in {base}.")
            for path in _files_in(top):
                try:
                    with path.open("rb") as file:
                        self.add_file(path.relative_to(base).as_posix(), file.read(MOST_BYTES + 1))
                except OSError as error:
                    raise Refused(f"Cannot read {path}: {error.strerror}.") from None

    def variable(self, name: str, value: str, secret: bool = False) -> Resource:
        """Returns a container's entry for a variable. Its value is kept here if it is or looks secret."""
        if not (secret or _SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value)):
            return {"name": name, "value": as_text(value)}
        self._add(name, value.encode(), f"${name}")
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": self.name, "key": name}}}

    def log_variables(self, location: str, as_here: bool) -> list[Resource]:
        """Returns the variables that open a log in the pods, with etcd's credentials kept in the Secret.

        `as_here` says that the certificates in `location` are files of this machine, which have to be sent.
        """
        if not location.startswith("etcd://"):
            return [self.variable("PET_BOARD_LOG", location)]
        url, _, query = open_log(location).location.partition("?")  # which moves a login into the query
        given = dict(parse_qsl(query))
        variables = []
        for option, name in VARIABLES.items():
            if not (value := given.pop(option, None) or os.environ.get(name)):
                continue
            is_login = option in ("user", "password")
            if not is_login and (as_here or value == os.environ.get(name)):
                value = self.add_file(f".etcd/{option}", _read_certificate(value))
            variables.append(self.variable(name, value, secret=is_login))
        return [self.variable("PET_BOARD_LOG", f"{url}?{urlencode(given)}".rstrip("?")), *variables]

    def volume(self) -> Mapping[str, object]:
        items = [{"key": key, "path": path} for key, path in self.paths.items()]
        return {"secret": {"secretName": self.name, "items": items}}


def _read_certificate(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None


def _files_in(top: Path) -> Iterator[Path]:
    """Yields a file, or those in a folder without the hidden ones and Python's caches."""
    if not top.is_dir():
        if top.exists() and not top.is_file():  # reading a pipe would block
            raise Refused(f"{top} is not a regular file.")
        yield top
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        paths = (Path(folder, name) for name in sorted(files) if name[0] != ".")
        yield from filter(Path.is_file, paths)

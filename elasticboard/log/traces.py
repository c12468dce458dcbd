"""Where the traces of `elasticboard profile` are kept: beside a job's records, if its log is a folder."""

from pathlib import Path

from elasticboard.log.directory import TRACE_SUFFIX, TRACES, DirectoryLog
from elasticboard.log.names import check_job_id
from elasticboard.log.protocol import Log

WITHOUT_FOLDER = "elasticboard-profiles"  # in the agent's working directory, if the log is in etcd


def trace_path(log: Log, job: str, name: str) -> Path:
    """Returns where a node puts a trace. It is too large for etcd."""
    if isinstance(log, DirectoryLog):
        return log.folder(job) / TRACES / f"{name}{TRACE_SUFFIX}"
    return Path(WITHOUT_FOLDER).absolute() / check_job_id(job) / f"{name}{TRACE_SUFFIX}"


def stored_traces(log: Log, job: str) -> dict[str, Path]:
    """Returns the traces that can be read through the log, by their file names."""
    return {path.name: path for path in log.traces(job)} if isinstance(log, DirectoryLog) else {}

"""Makes and checks job ids and writers' names, which become parts of paths and keys."""

import re
import secrets
import time

from elasticboard.log.protocol import LogError


def safe_name(text: str) -> str:
    """Returns the text in a form that can be part of a file name or key."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip(".-")[:60] or "job"


def new_job_id(name: str) -> str:
    """Returns a unique id made of the name, the time and a random suffix."""
    return f"{safe_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def check_job_id(job: str) -> str:
    """Returns the id, or raises LogError if it could not be a plain folder's name."""
    if not job or "/" in job or "\0" in job or job.startswith("."):
        raise LogError(f"{job!r} is not a job id.")
    return job

import subprocess
import sys
from pathlib import Path

from tests.real.conftest import site  # noqa: F401

SCRIPTS = Path(__file__).with_name("scripts")
COMMAND = (sys.executable, "-m", "elasticboard")
WATCH = (*COMMAND, "watch")
ATTACH = (*COMMAND, "attach")


def cli(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=90, **options)


def blamed(finding):
    """The culprits, and the file and text of the first line that is named."""
    first = finding.locations[0]
    return finding.culprits, Path(first.file).name, first.source

"""Stands in for a worker without importing torch. It ends when the file `stop` exists.

It makes the file ran-RANK-RESTARTS, and fails once if the file fail-RANK appears.
"""

import os
import time
from pathlib import Path

rank = os.environ["RANK"]
Path(f"ran-{rank}-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
while not Path("stop").exists():
    if Path(f"fail-{rank}").exists():
        Path(f"fail-{rank}").unlink()
        raise ValueError("a bad batch")
    time.sleep(0.05)

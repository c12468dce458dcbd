"""A worker without torch. It notes its place in `places`, and waits for a code to exit with in `exit`."""

import json
import os
import socket
import sys
import time
from pathlib import Path

place = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "GREETING", "TOKEN")}
with open("places", "a") as places:
    places.write(json.dumps({"host": socket.gethostname(), "args": sys.argv[1:], **place}) + "\n")
while not Path("exit").exists():
    time.sleep(0.1)
sys.exit(int(Path("exit").read_text() or 0))

"""Does to stdout and stderr what works only on a file, and prints in every way there is."""

import ctypes
import io
import os
import subprocess
import sys

print("buffered", sys.stdout.isatty(), os.path.sameopenfile(1, 2), flush=True)
os.fsync(sys.stdout)
os.fdatasync(sys.stderr.fileno())
sys.stdout.reconfigure(encoding="utf-8")
sys.stderr = io.TextIOWrapper(sys.stderr.buffer, encoding="latin-1", write_through=True)
sys.stderr.write("\r 10%\r\x1b[32m100%\x1b[0m café\r\n")
os.write(1, b"\xff\0" + b"x" * 3_000_000 + b"\n")
ctypes.CDLL(None).puts(b"from C")
subprocess.run([sys.executable, "-c", "import os; print('a child', flush=True); os.fsync(1)"], check=True)
os.fsync(os.pipe()[1])

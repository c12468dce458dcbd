"""Starts a Python whose working folder no longer exists."""

import os
import subprocess
import sys

os.mkdir("gone")
os.chdir("gone")
os.rmdir("../gone")
subprocess.run([sys.executable, "-c", "print('child')"], check=True)
raise KeyError("in a deleted folder")

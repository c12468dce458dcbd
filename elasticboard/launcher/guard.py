"""Stops a submitted job when its owner ends, even by SIGKILL.

The owner holds the only writing end of this process's input. The job's id is the argument.
"""

import sys

from elasticboard.reading.feed import Feed

if __name__ == "__main__":
    sys.stdin.read()
    Feed.open(job=sys.argv[1]).run("stop", origin="python")

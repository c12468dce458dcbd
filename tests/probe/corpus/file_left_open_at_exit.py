"""The same, where the script ends in a function by `sys.exit`."""

import sys
import time


def main():
    table = open("results.csv", "w")
    table.write("step,loss\n")
    time.sleep(1)
    sys.exit(3)


log = open("log.txt", "w")
log.write("begun\n")
main()

"""Catches the exit of argparse, and goes on."""

import argparse
import time

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
try:
    parser.parse_args(["--rate", "auto"])
except SystemExit as error:
    print("caught", error.code)
time.sleep(0.3)

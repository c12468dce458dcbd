"""Expects the first file that it opens to get the first free number."""

import os

print(os.open(os.devnull, os.O_RDONLY))

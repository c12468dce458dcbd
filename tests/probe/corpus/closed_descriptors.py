"""Closes every descriptor that it has inherited, and opens files and sockets of its own."""

import os
import socket
import time

time.sleep(0.3)
os.closerange(3, 4096)
files = [open(f"file{number}.txt", "w", buffering=1) for number in range(3)]
ours, theirs = socket.socketpair()
for number in range(960, 964):
    os.dup2(ours.fileno(), number)
for line in range(15):
    for file in files:
        file.write(f"{line}\n")
    time.sleep(0.1)
os.write(960, b"only this")
print(theirs.recv(4096))

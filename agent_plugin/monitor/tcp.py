"""Reads the byte counts of TCP connections, which /proc/PID/io leaves out for `send` and `recv`.

The kernel's sock_diag interface, which `ss` uses too, gives them to any user. Where it is missing, as in some
sandboxes, no connection is seen.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

REUSE_FOR = 0.15  # seconds for which one reading serves all ranks of a node
COST_FACTOR = 50  # a reading serves at least this many times its CPU time; a store's host has many sockets

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INFO = 2  # the attribute that holds a `struct tcp_info`
_CONNECTED = 0xB32  # a bit for each state in which data can move: established, and the half-closed ones
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_SOCKET = struct.Struct("=4x2s2s16s16s16xI8xI")  # inet_diag_msg: ports, addresses, unread bytes, inode
_COUNTS = struct.Struct("=120xQQ16xII")  # tcp_info: bytes acknowledged and received, data segments

Address = tuple[bytes, int]


class Connection(NamedTuple):
    ports: tuple[int, int]
    moved: int  # bytes that its owner has read, and that its peer has taken
    segments: int  # with data, in both directions


class _Socket(NamedTuple):
    inode: int
    local: Address
    remote: Address
    acknowledged: int
    read: int
    segments: int


def _replies(family: int) -> Iterator[bytes]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _CONNECTED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1.0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _BY_FAMILY or length < _HEADER.size:  # the end, or an error
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4


def _parse(reply: bytes) -> _Socket | None:
    port, remote_port, host, remote_host, unread, inode = _SOCKET.unpack_from(reply)
    offset = _SOCKET.size
    while offset < len(reply):
        length, kind = struct.unpack_from("=HH", reply, offset)
        if kind == _INFO and length - 4 >= _COUNTS.size:
            acknowledged, received, segments_in, segments_out = _COUNTS.unpack_from(reply, offset + 4)
            local, remote = (
                (host, int.from_bytes(port, "big")),
                (remote_host, int.from_bytes(remote_port, "big")),
            )
            return _Socket(inode, local, remote, acknowledged, received - unread, segments_in + segments_out)
        offset += _aligned(max(length, 4))
    return None


def read_connections() -> dict[int, Connection]:
    """Returns the connections of this network namespace by the inodes of their sockets."""
    sockets: list[_Socket] = []
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, AttributeError, struct.error):  # only Linux has AF_NETLINK
            sockets.extend(filter(None, map(_parse, _replies(family))))
    by_ends = {(one.local, one.remote): one for one in sockets}
    connections = {}
    for one in sockets:
        # Buffers hold megabytes. What a peer on this host has read shows progress while they drain.
        peer = by_ends.get((one.remote, one.local))
        delivered = peer.read if peer else one.acknowledged
        connections[one.inode] = Connection((one.local[1], one.remote[1]), one.read + delivered, one.segments)
    return connections


_latest: tuple[float, dict[int, Connection]] = (0.0, {})  # until when it serves, and the reading


def _recent_connections() -> dict[int, Connection]:
    global _latest
    if time.monotonic() >= _latest[0]:
        began = time.thread_time()
        connections = read_connections()
        cost = time.thread_time() - began
        _latest = time.monotonic() + max(REUSE_FOR, COST_FACTOR * cost), connections
    return _latest[1]


def _socket_inodes(pid: int) -> Iterator[int]:
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
            if target.startswith("socket:["):
                yield int(target.removeprefix("socket:[").removesuffix("]"))


def connections_of(pid: int) -> dict[int, Connection]:
    """Returns the connections that a process has open, by the inodes of their sockets."""
    known = _recent_connections()
    return {inode: known[inode] for inode in _socket_inodes(pid) if inode in known}

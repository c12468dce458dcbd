"""Talking to etcd v3, for the log and for the rendezvous. Importing this does not import gRPC."""

from elasticboard.etcd.address import Address, parse_address
from elasticboard.etcd.client import Client, under
from elasticboard.etcd.errors import EtcdError, LeaseGone, Outdated, Unreachable

__all__ = ["Address", "Client", "EtcdError", "LeaseGone", "Outdated", "Unreachable", "parse_address", "under"]

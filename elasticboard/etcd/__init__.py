"""Talks to etcd v3, for the log and for the rendezvous. Importing this does not import gRPC."""

from elasticboard.etcd.address import parse_address
from elasticboard.etcd.client import Client, under
from elasticboard.etcd.errors import EtcdError, LeaseGone, Unreachable

__all__ = ["Client", "EtcdError", "LeaseGone", "Unreachable", "parse_address", "under"]

"""Chooses MASTER_ADDR and MASTER_PORT for each round's workers, and hosts their store."""

import os
import socket
from dataclasses import dataclass

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.utils.distributed import get_free_port

from agent_plugin.membership.connect import host_worker_store
from agent_plugin.startup.ports import Ports


@dataclass
class WorkerMaster:
    """The address at which the workers meet, in the rounds in which this node has group rank 0."""

    params: RendezvousParameters
    rendezvous_address: tuple[str, int] | None  # None for a backend without a TCP store
    ports: Ports
    _store: TCPStore | None = None  # serves for as long as it is referred to

    @property
    def is_hosted_by_agent(self) -> bool:
        """Whether the agent hosts the workers' store. Otherwise rank 0 does."""
        return self.params.backend == "static" or os.getenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"

    def open(self, round: int) -> tuple[str, int]:
        """Returns a round's MASTER_ADDR and MASTER_PORT, and starts the store if the agent hosts it."""
        address = self.params.local_addr or socket.getfqdn()
        self._store = None
        if self.params.backend == "static" and self.rendezvous_address:
            if round == 1:  # scripts may rely on --master-port, and nothing stale is there yet
                return self.rendezvous_address
            address = self.rendezvous_address[0]
        if not self.is_hosted_by_agent:
            return address, self.ports.free_port() if self.ports.is_limited else get_free_port()
        self._store = host_worker_store(address, self.ports)
        return address, self._store.port

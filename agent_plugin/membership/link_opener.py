"""Opens a node's links to the rendezvous store, and the ports on which its peers reach it."""

from dataclasses import dataclass

from torch.distributed.elastic.rendezvous import RendezvousParameters

from agent_plugin.fallback.relay import Relay
from agent_plugin.membership.connect import (
    StoreUnreachable,
    connect,
    is_loopback,
    moved_endpoint,
    own_address,
)
from agent_plugin.membership.leaving import is_closing
from agent_plugin.membership.link import Link
from agent_plugin.membership.liveness import LivenessPort
from agent_plugin.membership.standing import Standing
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import Vitals
from agent_plugin.startup.ports import Ports
from elasticboard.log import Recorder


@dataclass
class LinkOpener:
    """Makes one `Link` after another. The node's own ports are opened with the first, and stay open."""

    params: RendezvousParameters
    timing: Timing
    ports: Ports
    vitals: Vitals
    relay: Relay
    standing: Standing
    recorder: Recorder
    _port: LivenessPort | None = None

    def open(self, may_host: bool, again: bool) -> Link:
        """Tries once to connect to the store, or to host it. Raises StoreUnreachable."""
        params = self.params
        params.endpoint = moved_endpoint() or params.endpoint
        connection = connect(params, may_host, again)
        one_host = is_loopback(params.local_addr)
        if not self._port:
            address = params.local_addr or own_address(params)
            self._port = LivenessPort(address, self.ports)
            if params.max_nodes > 1:
                self.vitals.start_responder(address, self.ports)
                self.relay.listen(address, self.ports)
        link = Link(
            connection,
            params.run_id,
            self.timing,
            self._port,
            self.vitals,
            self.standing,
            one_host,
            self.recorder,
        )
        if is_closing(link):
            link.close()
            raise StoreUnreachable("its node is shutting down")
        return link

"""Names one job's keys in etcd, and keeps them alive with leases.

    PREFIX/RUN_ID/lease         its lease is the job's, which every agent keeps alive
    PREFIX/RUN_ID/agents/ID     on each agent's own, short lease
    PREFIX/RUN_ID/keys/…        the rendezvous state and the store, on the job's lease

An agent that finds no other clears what an earlier job with the same id has left.
"""

import atexit
import contextlib
import secrets
import threading
from collections.abc import Iterator
from urllib.parse import quote

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from elasticboard.etcd import Client, EtcdError, LeaseGone, under

AGENT_TTL = 10  # seconds
EXPIRED = "The job's keys in etcd have expired."


@contextlib.contextmanager
def as_rendezvous_error() -> Iterator[None]:
    """Turns etcd's errors into the one that torch expects of a rendezvous backend."""
    try:
        yield
    except EtcdError as error:
        raise RendezvousConnectionError(EXPIRED if isinstance(error, LeaseGone) else error) from None


class Keyspace:
    """Registers this agent under a job's keys, and keeps both leases alive in a thread."""

    def __init__(self, client: Client, prefix: str, run_id: str, ttl: int, rejoin: bool) -> None:
        """Registers this agent. With `rejoin` the job must exist, so a returning node cannot restart it."""
        self.client = client
        self.id = secrets.token_hex(6).encode()
        root = f"/{prefix.strip('/')}/{quote(run_id, safe='')}/".encode()
        self.keys = root + b"keys/"
        self._own_key = root + b"agents/" + self.id
        self._own_lease = client.grant(AGENT_TTL)
        self._ttl = ttl
        self._left = threading.Event()
        marker, offered = root + b"lease", 0 if rejoin else client.grant(ttl)
        join = [client.put(self._own_key, b"", self._own_lease), client.get(marker)]
        begin = [client.delete(**under(self.keys)), client.put(marker, b"", offered), *join]
        alone = client.absent(**under(root + b"agents/"))
        reply = client.txn(join) if rejoin else client.txn(begin, when=[alone], otherwise=join)
        if not (found := reply.responses[-1].response_range.kvs):
            client.revoke(self._own_lease)
            raise LeaseGone
        self.lease: int = found[0].lease
        if offered not in (0, self.lease):
            client.revoke(offered)
        self.expired = False
        self._keeper = threading.Thread(target=self._keep_alive, name="elasticboard-etcd-lease", daemon=True)
        self._keeper.start()
        atexit.register(self._leave_for_good)

    def _keep_alive(self) -> None:
        client = self.client
        while not self._left.wait(min(AGENT_TTL, self._ttl) / 3):
            with contextlib.suppress(EtcdError):
                self.expired |= not client.refresh(self.lease)
                if not client.refresh(self._own_lease):
                    self._own_lease = client.grant(AGENT_TTL)
                    client.txn([client.put(self._own_key, b"", self._own_lease)])
        client.revoke(self._own_lease)
        client.close()

    def leave(self) -> None:
        """Stops renewing the leases, without waiting for etcd. Calls that are retrying give up."""
        self.client.retry_for = 0
        self._left.set()

    def _leave_for_good(self) -> None:
        self.leave()
        self._keeper.join(1)

"""Sends requests to an etcd cluster, with log-in, fail-over between members, and errors that name a cause."""

import contextlib
import re
import ssl
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any

from elasticboard.etcd.address import Address, bracketed
from elasticboard.etcd.compat import load_etcd3, size_in_use
from elasticboard.etcd.errors import EtcdError, LeaseGone, Outdated, Unreachable

ATTEMPT = 2.0  # seconds for one member to answer; an election takes one or two
PAGE = 256  # keys in one reply
_CHANNEL = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL", "UNKNOWN")
_STALE_TOKEN = re.compile("invalid auth token|revision of auth store is old|revision in header is old")
_REFUSALS = {
    "authentication failed": "refused the user name or password",
    "user name is empty": "needs a user and password (ELASTICBOARD_ETCD_USER, ELASTICBOARD_ETCD_PASSWORD)",
    "permission denied": "does not permit this user to do that",
    "database space exceeded": "has reached its quota; compact it and disarm the alarm",
}
_CONNECTION_FAILURES = {
    "connection refused": "the connection was refused",
    "verify_failed|verification": "its certificate is not signed by the ca_cert, or is for another host",
    "wrong_version_number": "it does not speak TLS",
    "bad_certificate|certificate_required|unknown_ca": "it does not accept this client's certificate",
    "dns|resolv": "its name does not resolve",
    "deadline|timed out": "it does not answer",
    "no leader": "it has no leader",
}


def under(prefix: bytes) -> dict[str, bytes]:
    """Returns the range of all keys that begin with `prefix`, as arguments of a request."""
    return {"key": prefix, "range_end": prefix[:-1] + bytes([prefix[-1] + 1])}


class Client:
    """A client for all members of one cluster.

    Safe to share between threads. A request may be sent twice, so each must be idempotent.
    """

    def __init__(self, address: Address, retry_for: float) -> None:
        """Connects to nothing yet. `retry_for` is the seconds for which a call keeps trying the endpoints."""
        self.address = address
        self.retry_for = retry_for
        self._etcd3 = load_etcd3()
        self.rpc = self._etcd3.etcdrpc
        self._members = [self._member(host, port) for host, port in address.endpoints]
        self._current = 0
        self._token: str | None = None if address.user else ""
        self._closed = False

    def _member(self, host: str, port: int) -> Any:
        address, files = self.address, {}
        if address.tls:
            roots = address.ca_cert or ssl.get_default_verify_paths().cafile
            if not roots:
                raise EtcdError("This machine has no root certificates. Give etcd's ca_cert.")
            try:  # gRPC would accept anything here, and later say only that it cannot connect
                context = ssl.create_default_context(cafile=(path := roots))
                if address.ssl_cert:
                    path = f"{address.ssl_cert} with {address.ssl_cert_key}"
                    context.load_cert_chain(address.ssl_cert, address.ssl_cert_key, password="")
            except OSError as error:
                why = "it is not a matching, unencrypted PEM file" if isinstance(error, ssl.SSLError) else ""
                raise EtcdError(f"Cannot use the certificate {path}: {why or error.strerror}.") from None
            files = {
                "ca_cert": roots,
                "cert_cert": address.ssl_cert or None,
                "cert_key": address.ssl_cert_key or None,
            }
        member = self._etcd3.client(bracketed(host), port, grpc_options=_CHANNEL, **files)
        member.authstub = self.rpc.AuthStub(member.channel)
        member.watchstub = self.rpc.WatchStub(member.channel)
        return member

    def close(self) -> None:
        """Closes the connections. Calls that are under way give up."""
        self._closed = True
        for member in self._members:
            member.close()

    def _metadata(self, member: Any, timeout: float | None) -> list[tuple[str, str]]:
        """Returns a request's metadata, logging in first if needed. etcd3's own log-in needs TLS, and is
        never renewed.
        """
        if (token := self._token) is None:
            request = self.rpc.AuthenticateRequest(name=self.address.user, password=self.address.password)
            token = self._token = member.authstub.Authenticate(request, timeout).token
        # A member that is cut off from the others then refuses at once.
        return [("hasleader", "true"), *([("token", token)] if token else [])]

    def call(self, stub: str, method: str, request: Any, retry_for: float | None = None) -> Any:
        """Sends a request to one member after another, until one answers or `retry_for` is over."""
        import grpc

        began, tries, timeout = time.monotonic(), 0, ATTEMPT
        retry_for = self.retry_for if retry_for is None else retry_for
        while not self._closed:
            index = self._current
            member, tries = self._members[index], tries + 1
            send = getattr(getattr(member, stub), method)
            try:
                metadata = self._metadata(member, timeout)
                if method == "LeaseKeepAlive":
                    return next(send(iter([request]), timeout, metadata))
                return send(request, timeout, metadata)
            except ValueError:  # gRPC's word for a channel that another thread has closed
                if not self._closed:
                    raise
            except grpc.RpcError as error:
                code, text = error.code().name, error.details() or ""
                if "authentication is not enabled" in text:
                    self._token = ""
                    continue
                if _STALE_TOKEN.search(text) and self.address.user:
                    self._token = None
                elif self._is_final(code, text):
                    raise self._refusal(text) from None
                elif self._current == index:
                    self._current = (index + 1) % len(self._members)
                if tries >= max(2, len(self._members)) and time.monotonic() - began >= retry_for:
                    raise Unreachable(
                        f"Cannot reach etcd at {self.address}: {self._why_unreachable(text)}."
                    ) from None
                if tries % len(self._members) == 0:
                    timeout = min(2 * ATTEMPT, timeout + 0.5)  # it may be busy rather than gone
                    time.sleep(0.1)
        raise Unreachable(f"The connection to etcd at {self.address} was closed.")

    @staticmethod
    def _is_final(code: str, text: str) -> bool:
        busy = "too many requests" in text
        return any(known in text for known in _REFUSALS) or not (code in _TRANSIENT or busy)

    def _refusal(self, text: str) -> EtcdError:
        known = next((words for sign, words in _REFUSALS.items() if sign in text), None)
        kind = EtcdError
        if "lease not found" in text:
            kind = LeaseGone
        elif "compacted" in text:
            kind = Outdated
        return kind(f"etcd at {self.address} {known or 'says: ' + ' '.join(text.split())[:200]}.")

    def _why_unreachable(self, text: str) -> str:
        for pattern, words in _CONNECTION_FAILURES.items():
            if re.search(pattern, text, re.IGNORECASE):
                return words
        if self.address.tls:
            return "the connection was closed; check ssl_cert, and that it is etcd with TLS"
        return "the connection was closed; check that it is etcd, and whether it needs TLS (ca_cert)"

    def range(self, key: bytes, **options: Any) -> Any:
        return self.call("kvstub", "Range", self.rpc.RangeRequest(key=key, **options))

    def scan(self, prefix: bytes, after: int = 0) -> tuple[list[Any], int]:
        """Returns the keys that have changed after a revision, and the revision at which all were read.

        To filter a page by revision, etcd reads the whole range. So it filters only the first, which usually
        has all the changes, and the others are filtered here.
        """
        span, revision = under(prefix), 0
        found: list[Any] = []
        while True:
            changed_since = after + 1 if after and not revision else 0
            try:
                reply = self.range(**span, limit=PAGE, revision=revision, min_mod_revision=changed_since)
            except Outdated:
                return self.scan(prefix, after)
            found += [item for item in reply.kvs if item.mod_revision > after]
            revision = revision or reply.header.revision
            if not reply.more:
                return found, revision
            span["key"] = reply.kvs[-1].key + b"\0"

    def txn(self, then: Sequence[Any], when: Sequence[Any] = (), otherwise: Sequence[Any] = ()) -> Any:
        """Runs the operations `then` if all conditions `when` hold, else those of `otherwise`."""
        request = self.rpc.TxnRequest(compare=when, success=then, failure=otherwise)
        return self.call("kvstub", "Txn", request)

    def put(self, key: bytes, value: bytes, lease: int = 0) -> Any:
        """Returns an operation for `txn`, as `get` and `delete` do. Sends nothing."""
        return self.rpc.RequestOp(request_put=self.rpc.PutRequest(key=key, value=value, lease=lease))

    def get(self, key: bytes, **options: Any) -> Any:
        return self.rpc.RequestOp(request_range=self.rpc.RangeRequest(key=key, **options))

    def delete(self, key: bytes, range_end: bytes = b"") -> Any:
        request = self.rpc.DeleteRangeRequest(key=key, range_end=range_end)
        return self.rpc.RequestOp(request_delete_range=request)

    def unchanged(self, key: bytes, revision: int, range_end: bytes = b"") -> Any:
        """Returns a condition for `txn`: the key was last changed at this revision."""
        compare = self.rpc.Compare
        return compare(key=key, range_end=range_end, target=compare.MOD, mod_revision=revision)

    def absent(self, key: bytes, range_end: bytes = b"") -> Any:
        """Returns a condition for `txn`: the key does not exist."""
        return self.unchanged(key, 0, range_end)

    def grant(self, seconds: int) -> int:
        """Creates a lease and returns its id."""
        return int(self.call("leasestub", "LeaseGrant", self.rpc.LeaseGrantRequest(TTL=seconds)).ID)

    def refresh(self, lease: int) -> bool:
        """Renews a lease. Returns False if it has expired."""
        return bool(
            self.call("leasestub", "LeaseKeepAlive", self.rpc.LeaseKeepAliveRequest(ID=lease)).TTL > 0
        )

    def revoke(self, lease: int) -> None:
        """Ends a lease if etcd answers at once. It expires anyway."""
        with contextlib.suppress(EtcdError):
            self.call("leasestub", "LeaseRevoke", self.rpc.LeaseRevokeRequest(ID=lease), retry_for=0)

    def size(self) -> int:
        """Returns the bytes that count against the quota."""
        return size_in_use(self.call("maintenancestub", "Status", self.rpc.StatusRequest()))

    def watch(self, key: bytes, range_end: bytes, after: int) -> "Watch":
        """Opens a watch on a range of keys.

        Do so right after a call, which has found a live member and a valid token.
        """
        create = self.rpc.WatchCreateRequest(key=key, range_end=range_end, start_revision=after + 1)
        metadata = [("hasleader", "true"), *([("token", self._token)] if self._token else [])]
        request = self.rpc.WatchRequest(create_request=create)
        return Watch(self._members[self._current].watchstub.Watch(iter([request]), None, metadata))


class Watch:
    """A stream of changes in the order of their revisions.

    It may end at any time, and its user then reads anew.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def changes(self, seconds: float) -> Generator[list[Any], None, None]:
        """Yields whole revisions at a time, for at most so long.

        If the loop is left early, the watch goes on.
        """
        import grpc

        timer = threading.Timer(seconds, self.close)
        timer.daemon = True
        timer.start()
        try:
            for reply in self._stream:
                if reply.canceled or reply.compact_revision:
                    break
                if reply.events:
                    yield list(reply.events)
            self.close()
        except grpc.RpcError:
            pass
        finally:
            timer.cancel()

    def close(self) -> None:
        self._stream.cancel()

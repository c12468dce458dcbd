"""Carries out the leader's requests on this node."""

from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace
from torch.distributed import TCPStore

from agent_plugin.doctor import network
from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.log_trial import LogMark
from agent_plugin.doctor.meeting_store import MeetingStore
from agent_plugin.doctor.options import Options
from agent_plugin.doctor.protocol import Begin, Connect, Contacts, Prepare, Time
from agent_plugin.doctor.reports import Backend, Network, Reach, Survey, Timing
from agent_plugin.doctor.workers import Trial, Workers
from agent_plugin.membership.connect import host_worker_store
from agent_plugin.membership.records import Records

MOST_PEERS = 32  # that one node connects to, so that the work grows no faster than the job
# Bytes of one all_reduce: enough that bandwidth counts, and not latency.
SIZES: dict[Backend, int] = {"nccl": 256 * 2**20, "gloo": 4 * 2**20}


class Tasks:
    """One node's work in one check."""

    def __init__(
        self, options: Options, meeting_store: MeetingStore, survey: Future[Survey], workers: Workers
    ) -> None:
        self._meeting_store, self._survey, self._workers = meeting_store, survey, workers
        self._mark = LogMark(options.log)
        self._name = options.node
        self._networks: dict[str, Network] = {}
        self._counts: dict[str, int] = {}  # of each node's workers
        self._store: TCPStore | None = None  # for the groups in which this node is the first

    def begin(self, request: Begin, slot: int) -> Survey:
        if request.spans_machines:  # torch listens on all interfaces
            self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        else:
            self._store = host_worker_store("127.0.0.1")
        self._name = request.names[slot]
        self._mark.write(request.mark, self._name)
        survey = self._survey.result()
        own = replace(survey.network, port=self._store.port, hosts_rendezvous=self._meeting_store.is_host)
        return replace(survey, network=own)

    def connect(self, request: Connect) -> Contacts:
        self._networks = request.networks
        names = list(request.networks)
        place = names.index(self._name)
        peers = (names[place + 1 :] + names[:place])[:MOST_PEERS]
        attempts = [in_background(partial(self._reach, peer)) for peer in peers]
        return Contacts(tuple(attempt.result() for attempt in attempts), self._mark.read())

    def prepare(self, request: Prepare) -> None:
        self.clean_up()
        self._counts = request.workers
        self._workers.prepare(request.workers.get(self._name, 0))

    def time(self, request: Time, number: int, records: Records) -> Timing:
        group = next((group for group in request.groups if self._name in group), None)
        if not group:
            return Timing(())
        first, size, name = group[0], SIZES[request.backend], f"{number}.{request.groups.index(group)}"
        reach = Reach(first, address="127.0.0.1") if first == self._name else self._reach(first)
        error, seconds = reach.error, 0.0
        if not error:
            trial = Trial(
                request.backend,
                reach.address,
                self._networks[first].port,
                name,
                first_rank=0 if first == self._name else self._counts[first],
                world_size=sum(self._counts[node] for node in group),
                size=size,
            )
            answer = self._workers.run(trial, lambda: records.get(f"failed/{name}", str) or "")
            error, seconds = answer.error, answer.seconds
        if error:  # the partner's error, if it came later, is only an effect
            error = records.propose(f"failed/{name}", f"on {self._name}, {error}")
        return Timing(group, request.backend, size, seconds, error)

    def clean_up(self) -> None:
        self._mark.remove()

    def _reach(self, peer: str) -> Reach:
        return network.reach(peer, self._networks[peer], self._networks[self._name], self._meeting_store.host)

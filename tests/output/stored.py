"""Stores output as a node's relay does, in this process."""

from agent_plugin.output.store import Place, Store
from agent_plugin.output.transcript import Transcript


class Printer:
    """One rank of one round."""

    def __init__(
        self, job_folder, round=1, rank=0, limit=1 << 20, local_ranks=1, store=None, clock_offset=0.0
    ):
        self._store = store or Store(str(job_folder), "node")
        self._place = Place(str(job_folder), "node", round, rank, local_ranks, limit, clock_offset)
        self._transcript = Transcript()

    def write(self, data, stream=b"o"):
        self._transcript.add(stream, data if isinstance(data, bytes) else data.encode())
        self._store.save(self._place, self._transcript)
        return self

    def count(self, start, end):
        return self.write("".join(f"line {number} {'.' * 80}\n" for number in range(start, end)))

"""Flight Recorder dumps: who is named, under any names, and with any of them missing or cut."""

import gzip
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest

from benchmarks.simulated_dumps import FAULTS, Job, Operation, faulty_job, write
from tests.importers.reading import SHARED, moment, verdict

KINDS = dict(
    zip(
        FAULTS,
        ("missing_rank", "rank_left_behind", "collective_mismatch", "collective_mismatch"),
        strict=True,
    )
)


def judged(dumps, name="trace_{}"):
    shutil.rmtree("dumps", ignore_errors=True)
    return moment(write(dumps, Path("dumps"), name))


def stopped(rank=5, only_active=False):
    job = Job(tensor=2, stages=2, replicas=3)
    job.limit[rank] = len(job.programs[rank]) - 1
    return job.dumps(only_active)


def damage(folder, rng, count):
    for path in rng.sample(sorted(folder.iterdir()), count):
        data = path.read_bytes()
        path.unlink()
        if rng.random() < 0.6:
            path.write_bytes(data[: rng.randrange(len(data))])


@pytest.mark.parametrize("fault", FAULTS)
def test_the_faulty_rank_is_named_and_damage_never_moves_the_blame(fault):
    for seed in range(12):
        job, rank = faulty_job(seed, fault)
        seen = judged(job.dumps(only_active=seed % 2), "r{}.json" if seed % 3 == 0 else "r{}")
        assert (seen.state, *verdict(seen)) == ("hung", KINDS[fault], [rank]), seed
        damage(Path("dumps"), random.Random(seed), 2)
        assert verdict(moment("dumps"))[1] in ([rank], []), seed


def test_a_mismatch_is_placed_in_the_users_code():
    job, rank = faulty_job(0, "other_operation")
    first = judged(job.dumps()).findings[0].locations[0]
    assert (first.ranks, first.file, first.line) == ([rank], "/home/me/train.py", 40)


@pytest.mark.parametrize(
    "name", ["{}", "run2026{}", "job7_rank{}_try1.pkl", "rank_{:03}.json", "node{0}/trace", "a.log.{}"]
)
def test_any_naming(name):
    assert verdict(judged(stopped(11), name)) == ("missing_rank", [11])


def test_files_in_any_order_packed_or_saved_on_windows():
    paths = sorted(write(stopped(), Path("dumps"), "r{}.json").iterdir(), reverse=True)
    paths[0].write_bytes(gzip.compress(paths[0].read_bytes()))
    Path("dumps/r5.json").write_text(json.dumps(stopped()[5], indent=2), "utf-16", newline="\r\n")
    seen = moment(*paths)
    assert (verdict(seen), seen.job.imported.notes) == (("missing_rank", [5]), ())


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickles_that_python_wrote_again(protocol):
    for path in write(stopped(), Path("dumps")).iterdir():
        path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"note": "é" * 300}, protocol))
    assert verdict(moment("dumps")) == ("missing_rank", [5])


def test_of_two_runs_the_newer_counts():
    old = stopped(2)
    for entry in (entry for dump in old for entry in dump["entries"]):
        entry["time_created_ns"] -= 10**12
    write(old, Path("dumps"), "b_{}")
    assert verdict(moment(write(stopped(), Path("dumps"), "a_{}"))) == ("missing_rank", [5])


def test_a_dump_left_over_from_earlier_is_not_blamed():
    dumps = stopped()
    dumps[3] = Job(tensor=2, stages=2, replicas=3, steps=1).dumps()[3]
    assert verdict(judged(dumps)) == ("missing_rank", [5])


def test_a_rank_without_a_dump_is_pointed_at_but_not_blamed():
    judged(stopped())
    Path("dumps/trace_5").unlink()
    [finding] = moment("dumps").findings
    assert (finding.severity, finding.culprits, "rank 5" in finding.evidence[0]) == ("error", [], True)


def test_a_healthy_job_is_neither_blamed_nor_called_healthy():
    seen = judged(Job().dumps())
    assert (seen.state, *verdict(seen)) == ("lost", "inconclusive", [])


def test_everyone_in_one_collective_names_nobody():
    dumps = Job().dumps()
    for dump in dumps:
        dump["entries"][-1] |= {"state": "started", "retired": False}
    assert verdict(judged(dumps)) == ("transport_stall", [])


def test_one_rank_with_a_call_too_many_does_not_blame_the_rest():
    job = Job()
    job.programs[0].append(Operation("0", "all_reduce", 50))
    job.limit[0] += 1
    assert verdict(judged(job.dumps())) == ("collective_timeout", [])


def test_groups_in_opposite_order():
    job = Job(tensor=2, stages=1, replicas=1, steps=1)
    job.programs[1].insert(0, job.programs[1].pop())
    assert verdict(judged(job.dumps())) == ("wait_cycle", [])


def test_a_rank_that_stopped_with_a_send_open_is_named_if_its_peers_went_past_theirs():
    job = Job(tensor=4, stages=3, replicas=1, steps=1)
    job.limit[1], job.limit[6] = 6, 1  # after its second send, and after its first receive
    assert verdict(judged(job.dumps())) == ("missing_rank", [1, 6])


def test_the_parts_of_finished_batches_are_not_waits():
    dumps = stopped()
    for dump in dumps:
        entries = []
        for entry in dump["entries"]:
            part = entry | {"state": "scheduled", "retired": False}
            entries += [part, entry | {"profiling_name": "nccl:coalesced"}] if entry["is_p2p"] else [entry]
        dump["entries"] = entries
    assert verdict(judged(dumps)) == ("missing_rank", [5])


def test_gloo_records_no_members_and_retires_what_has_failed():
    dumps = stopped()
    for dump in dumps:
        dump["pg_config"] = {"": {"name": "", "desc": "", "ranks": "[]"}}
        dump["entries"] = [
            entry
            | {"profiling_name": "gloo" + entry["profiling_name"][4:], "state": "scheduled", "retired": True}
            for entry in dump["entries"]
            if not entry["is_p2p"]
        ]
    [finding] = judged(dumps).findings
    assert (finding.kind, finding.severity, finding.culprits) == ("missing_rank", "warning", [5])


@pytest.mark.skipif(not SHARED.exists(), reason="the real dumps are not part of the project")
@pytest.mark.parametrize(("name", "faulty"), [("lock_gil_1st", [9, 14]), ("gpu_error_1st", [12, 14])])
def test_real_dumps(name, faulty):
    assert verdict(moment(SHARED / "nccl-dumps" / name))[1] == faulty
    for seed in range(15):
        folder = Path(str(seed))
        folder.mkdir()
        for path in (SHARED / "nccl-dumps" / name).glob("_dump_*"):
            (folder / path.name).write_bytes(path.read_bytes())
        damage(folder, random.Random(seed), 1 + seed % 5)
        assert set(verdict(moment(folder))[1]) <= set(faulty)

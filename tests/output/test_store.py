"""The files of output: their lines, their rotation and their limit."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_plugin.output.client import JOB_LIMIT, NODE_LIMIT, node_limit
from agent_plugin.output.store import KEPT_ROUNDS, Store, records
from agent_plugin.output.transcript import LONGEST_LINE, Transcript
from elasticboard.log.output import OutputFolder
from elasticboard.reading.output import GAP, OutputCursor
from elasticboard.state import Job
from tests.output.stored import Printer

LIMIT = 1 << 20


def texts(folder, rank=None, round=None):
    return [
        line.text.rstrip(" .") for line in OutputCursor(OutputFolder(folder), rank, round, None).read(Job(""))
    ]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.log"))


@settings(max_examples=50)
@given(st.lists(st.sampled_from([b"a", b"bc", b"\r", b"\n", b"\r\n", b"\xff"]), max_size=12))
def test_lines_do_not_depend_on_how_the_writes_were_cut(writes):
    def lines(writes):
        transcript = Transcript()
        for data in writes:
            transcript.add(b"o", data)
        transcript.end(b"o")
        return [record.partition(b" ")[2] for record in records(transcript.take()[0], 0.0)]

    assert lines(writes) == lines([b"".join(writes)])


def test_a_progress_bar_takes_one_line_and_stays_below_the_other_stream(tmp_path):
    rank = Printer(tmp_path)
    for percent in range(101):
        rank.write(f"\r{percent}%|####|", b"e")
    assert (texts(tmp_path), size(tmp_path) < 50) == (["100%|####|"], True)
    rank.write("loss 0.1\n")
    assert texts(tmp_path) == ["loss 0.1", "100%|####|"]
    rank.write("\rdone\n", b"e")
    assert texts(tmp_path) == ["loss 0.1", "done"]


def test_a_line_without_end_is_cut_and_nothing_of_it_is_lost(tmp_path):
    rank = Printer(tmp_path)
    for _ in range(10):
        rank.write("x" * 9_999)
    assert ("".join(texts(tmp_path)), max(map(len, texts(tmp_path)))) == ("x" * 99_990, LONGEST_LINE)


def test_rotation_keeps_the_start_and_the_end_and_spares_a_quiet_rank(tmp_path):
    store = Store(str(tmp_path), "node")
    Printer(tmp_path, rank=1, local_ranks=2, store=store).count(0, 1_000)
    Printer(tmp_path, local_ranks=2, store=store).count(0, 30_000)
    loud = texts(tmp_path, rank=0)
    gap = loud.index(GAP.rstrip("."))
    assert loud[:gap] == [f"line {number}" for number in range(gap)]
    assert loud[gap + 1 :] == [f"line {number}" for number in range(30_000 - len(loud) + gap + 1, 30_000)]
    assert (len(texts(tmp_path, rank=1)), 0.9 * LIMIT < size(tmp_path) <= LIMIT) == (1_000, True)


def test_the_limit_holds_over_many_rounds_and_new_agents_and_past_rounds_keep_their_ends(tmp_path):
    for round in range(1, 21):
        Printer(tmp_path, round).count(0, 3_000).write(f"Traceback of round {round}\n")
        assert size(tmp_path) <= LIMIT
    rounds = OutputFolder(tmp_path).rounds()
    assert (rounds, len(rounds) > 5) == (list(range(rounds[0], 21)), True)
    assert [texts(tmp_path, round=n)[-1] for n in rounds] == [f"Traceback of round {n}" for n in rounds]


def test_very_old_rounds_go_even_if_their_node_has_left(tmp_path):
    for round in (1, 2):
        Printer(tmp_path, round, rank=5, store=Store(str(tmp_path), "gone")).write("old\n")
    Printer(tmp_path, KEPT_ROUNDS + 1).write("new\n")
    assert OutputFolder(tmp_path).rounds() == [2, KEPT_ROUNDS + 1]


def test_the_nodes_of_a_large_job_share_its_limit():
    assert (node_limit(8, 16, False), node_limit(8, 16_384, True)) == (NODE_LIMIT, NODE_LIMIT)
    assert 2_048 * node_limit(8, 16_384, False) == JOB_LIMIT


def test_lines_wait_while_the_log_is_gone_and_a_torn_write_is_mended(tmp_path):
    job = tmp_path / "job"
    job.mkdir()
    rank = Printer(job).write("lost with the log\n")
    shutil.rmtree(job)
    with pytest.raises(FileNotFoundError):
        rank.write("one\n")
    job.mkdir()
    rank.write("two\n")
    with next(job.rglob("*.log")).open("ab") as file:
        file.write(b"1767608100.000 o tor")
    assert texts(job) == ["one", "two"]
    rank.write("three\n")
    assert texts(job) == ["one", "two", "three"]

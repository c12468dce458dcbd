"""The parts of a save that need no worker."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import elasticboard as eb
from agent_plugin.probe.checkpoints import Load
from agent_plugin.probe.frames import Ownership
from agent_plugin.probe.saving import journal
from agent_plugin.probe.saving.numbering import ASSUMED, CERTAIN, READ, UNKNOWN, start_of
from agent_plugin.probe.saving.rank_zero import as_only_rank, is_per_rank
from agent_plugin.saving.attempt import Result
from agent_plugin.saving.ranks import Ranks
from agent_plugin.saving.series import SaveSettings, Series
from agent_plugin.saving.votes import Vote, at_one_step, best_offer, of_all
from tests.saving.conftest import voters

LAST = {"round": 1, "step": 70, "files": {"/run/last.pt": (1.0, 1.0)}}


def test_without_the_agent_it_does_nothing_and_imports_nothing_heavy():
    code = "import sys, elasticboard as eb; assert eb.on_save(print) is print; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pandas", "panel", "msgspec"} & set(loaded.split())


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="a function of the step"):
        eb.on_save("checkpoint.pt")
    with pytest.raises(ValueError, match="not -1"):
        eb.on_save(print, step=-1)


@pytest.mark.parametrize(
    ("loads", "carried", "may_skip", "last", "start"),
    [
        ([], 0, False, None, (ASSUMED, 0)),
        ([Load("/run/last.pt", "weights", None, 1.0)], None, False, LAST, (CERTAIN, 70)),
        ([Load("/run/last.pt", "state", 90, 2.0)], None, False, LAST, (READ, 90)),  # the script's own, since
        ([Load("/run/last.pt", "state", 39, 1.0)], 40, False, None, (READ, 40)),  # it numbers steps from 0
        ([Load("/run/last.pt", "state", 43, 1.0)], 40, True, None, (READ, 43)),  # three were skipped
        ([Load("/run/last.pt", "weights", 0, 1.0)], 0, False, None, (READ, 0)),
        ([Load("/run/last.pt", "state", None, 1.0)], 0, False, None, (READ, 0)),
        ([Load("/pretrained.pt", "state", 5000, 1.0)], 0, False, None, (ASSUMED, 0)),
        ([Load("/home/.cache/hub/model.pt", "weights", 5000, 1.0)], None, False, None, (ASSUMED, 0)),
        ([Load("/run/other.pt", "state", None, 1.0)], None, False, None, (UNKNOWN, 0)),
        ([], None, False, LAST, (ASSUMED, 70)),  # as with pickle
    ],
)
def test_the_step_that_a_script_has_resumed_from(loads, carried, may_skip, last, start):
    assert start_of(loads, carried, may_skip, last) == start


@pytest.mark.parametrize(
    "path", ["ckpt_0.pt", "rank0.pt", "rng_state_2.pth", "rank_002/a.pt", "0/a.pt", "2.pt"]
)
def test_a_file_of_one_rank(path):
    assert is_per_rank(f"/run/{path}", rank=2, step=40)


@pytest.mark.parametrize(
    "path",
    ["last.pt", "step-40.pt", "epoch=0-step=40.ckpt", "test_x0/resnet50.pt", "model-00002-of-00002.bin"],
)
def test_a_file_of_the_whole_job(path):
    assert not is_per_rank(f"/run/{path}", rank=2, step=40)


def test_a_survivor_is_rank_0_by_whatever_name_its_function_asks(monkeypatch):
    import torch.distributed as dist

    monkeypatch.setenv("LOCAL_RANK", "1")
    rank, master_process, lora_rank, args = 3, False, 3, SimpleNamespace(local_rank=1)

    class Trainer:
        def __init__(self):
            self.args = args

        def is_first(self):
            return self.args.local_rank == 0

        def save(self):
            return rank, master_process, lora_rank, self.is_first(), dist.get_rank(), os.environ["LOCAL_RANK"]

    save = Trainer().save
    with as_only_rank(save, 3, Ownership(os.path.dirname(os.__file__), "")):
        assert save() == (0, True, 3, True, 0, "0")
    assert (rank, master_process, args.local_rank, os.environ["LOCAL_RANK"]) == (3, False, 1, "1")


def test_a_staged_file_leaves_the_earlier_one_whole_if_nobody_can_undo_it():
    Path("last.pt").write_text("earlier")
    with pytest.raises(SystemExit), journal.Journal("journal", "token").staged("last.pt") as stage:
        Path(stage).write_text("half of")
        raise SystemExit
    assert Path("last.pt").read_text() == "earlier"
    with journal.Journal("later", "other").staged("last.pt") as stage:
        Path(stage).write_text("later")
    journal.keep("later")
    assert sorted(os.listdir()) == ["journal", "last.pt"]  # the half file is gone too


def test_two_ranks_that_overwrite_one_file_put_the_earlier_one_back():
    Path("last.pt").write_text("earlier")
    for name in ("first", "second"):
        journal.Journal(name, "token").audit("open", ("last.pt", "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        Path("last.pt").write_text(name)
    for name in ("first", "second"):
        journal.undo(name)
    assert (os.listdir(), Path("last.pt").read_text()) == (["last.pt"], "earlier")


def results(nodes, votes, tally=of_all, **options):
    """Lets these nodes vote at the same time."""

    def agree(voting, vote):
        return voting.agree("stage", lambda _: vote, tally, **({"seconds": 60} | options))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(agree, nodes, votes))


def test_all_nodes_come_to_the_highest_count():
    assert {vote.count for vote in results(voters(3), [Vote(count=count) for count in (7, 9, 8)])} == {9}


def test_trouble_on_one_node_ends_a_stage_without_the_others():
    found = results(voters(3), [Vote("rank 0 has failed"), None, None], veto=lambda: "")
    assert {vote.trouble for vote in found} == {"rank 0 has failed"}


def test_a_dead_node_is_not_waited_for_and_the_best_survivor_is_chosen():
    offers = [Vote(rank=rank, count=count) for rank, count in ((1, 8), (2, 9), (3, 9))]
    found = results(voters(4, dead={0})[1:], offers, best_offer)
    assert {(vote.node, vote.rank, vote.trouble) for vote in found} == {(2, 2, "")}


def test_a_silent_node_is_overruled_and_knows_it(monkeypatch):
    monkeypatch.setattr("agent_plugin.saving.voting.LATE", 0.0)
    present, silent = voters(2)
    assert results([present], [Vote()], seconds=0)[0].trouble == "node-1 did not answer"
    assert results([silent], [Vote()])[0].broken
    assert (present.overruled, silent.overruled) == (False, True)


def test_ranks_at_different_steps_do_not_save():
    assert (
        at_one_step([Vote(count=7), Vote(count=8)]).trouble
        == "the ranks stopped after different steps, 7 and 8"
    )


def test_a_rounds_own_save_is_not_taken_for_the_one_that_it_has_resumed_from():
    settings, roster = SaveSettings(timeout=60.0), SimpleNamespace(job="job", round=1)
    series = Series(
        roster, voters(1)[0], Ranks(SimpleNamespace(workers=[])), None, None, settings, settings.last
    )
    series.settle(Result("saved", Vote(), step=31))
    assert (series.attempt("second").last, settings.last["step"]) == (None, 31)

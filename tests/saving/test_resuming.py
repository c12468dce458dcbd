"""Which step the save function is given after a restart, and when it is better not to save."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed import HashStore

from agent_plugin.membership.records import Records
from agent_plugin.probe.frames import Ownership
from agent_plugin.probe.saving import calling, journal
from agent_plugin.probe.saving.numbering import has_loaded, ignores_step, own_checkpoint
from agent_plugin.probe.saving.rank_zero import as_only_rank
from agent_plugin.saving.series import SaveSettings, Series
from agent_plugin.saving.votes import MAX_FILES, Vote, of_all
from elasticboard.events import JustInTimeSave
from tests.saving.test_calls import FAULT_STEP, files, no_veto
from tests.waiting import wait_for

WEIGHTS = {"model": {"0.weight": torch.zeros(1)}, "how far": 30}
STATE = WEIGHTS | {"optimizer": {"param_groups": []}}


def save_together(pair, steps=3, **options):
    pair.wait_for_steps(steps)
    return pair.attempt(**options).together(no_veto, stops=False)


def test_a_file_that_every_rank_writes_is_known_whoever_was_last():
    seen = [Vote(files={"/last.pt": (time, time)}) for time in (2.0, 3.0, *[1.0] * MAX_FILES, 4.0)]
    last = {"round": 1, "step": 70, "files": of_all(seen).files}
    known = [time for time in (0.5, 1.0, 3.0, 4.0, 4.5) if has_loaded(last, {"/last.pt": time})]
    assert known == [1.0, 3.0, 4.0]


def test_the_files_of_a_folder_that_is_renamed_into_place_are_known():
    Path("unfinished").mkdir()
    Path("unfinished/model.pt").touch()
    notes = journal.Journal("journal", "token")

    def save():
        notes.audit("os.rename", ("unfinished", "step-30", -1, -1))
        os.rename("unfinished", "step-30")

    assert list(calling.call(save, notes).files) == [os.path.realpath("step-30/model.pt")]


def test_a_distributed_checkpoint_is_known_by_the_next_round(start):
    first = start("sgd", "save in shards")
    saved = save_together(first)
    first.kill()
    Path("store").unlink()
    second = start("sgd", "save in shards", "resumes from shards")
    result = save_together(second, last={"round": 1, "step": 1000, "files": saved.vote.files})
    assert (result.outcome, 1003 < result.step < 2000) == ("saved", True)


def test_a_node_that_has_just_joined_learns_of_the_latest_save():
    records = Records(HashStore(), "round")
    older, latest = ({"round": round, "step": 90 - round, "files": {"/a": (1.0, 2.0)}} for round in (1, 2))
    nodes = [
        Series(None, None, None, None, None, SaveSettings(60.0, last), last) for last in (latest, older, None)
    ]
    for node in nodes:
        node.tell_earlier(records)
    for node in nodes:
        node.learn_earlier(records)
    assert [(node.earlier, node.settings.last) for node in nodes] == [(latest, latest)] * 3


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_checkpoint_without_a_step_is_not_taken_for_pretrained_weights(start, optimizer):
    torch.save(WEIGHTS, "checkpoint.pt")
    before, pair = files(), start(optimizer, "resumes")
    result = save_together(pair)
    assert (result.outcome, result.step) == ("failed", None)
    assert "checkpoint.pt is the script's own checkpoint" in result.vote.trouble
    pair.ranks.undo_files()
    assert files() == before


def test_pretrained_weights_are_no_checkpoint_of_the_scripts_own():
    assert own_checkpoint(["/run/pretrained.pt", "/other/step-9.pt"], ["/run/step-30.pt"]) == ""
    assert own_checkpoint(["/run/step-9.pt"], ["/run/step-30.pt"]) == "/run/step-9.pt"


def test_an_unknown_step_is_noticed_before_a_save_is_due(start):
    torch.save(STATE, "checkpoint.pt")
    pair, changed = start("sgd", "resumes"), os.path.getmtime("checkpoint.pt")
    wait_for(lambda: pair.ranks.lack_step(None), "the ranks to say so")
    ours = {"round": 1, "step": 30, "files": {os.path.realpath("checkpoint.pt"): (changed, changed)}}
    assert not pair.ranks.lack_step(ours)
    assert save_together(pair).outcome == "skipped"


def test_a_function_that_ignores_the_step_is_called_though_that_is_unknown(start):
    torch.save(STATE, "checkpoint.pt")
    pair = start("sgd", "resumes", "ignores the step")
    result = save_together(pair)
    assert (result.outcome, result.step, pair.ranks.lack_step(None)) == ("saved", None, False)
    assert JustInTimeSave("stop", "saved").describe().startswith("All ranks saved before the stop")


def test_only_a_function_that_cannot_see_its_argument_ignores_it():
    class Saver:
        def ignores(self, step):
            return self.step

        def uses(self, step):
            return self, step

    assert all(map(ignores_step, [lambda step: print(), Saver().ignores]))
    using = [lambda step: step, lambda step: lambda: step, lambda step: locals(), lambda *args: args]
    assert not any(map(ignores_step, [*using, Saver().uses, partial(print, 1), print]))


def test_weights_that_are_not_finite_do_not_replace_the_checkpoint_at_a_planned_stop(start):
    Path("checkpoint.pt").write_text("the last good one")
    before = files()
    result = save_together(start("weights overflow", "after the step"), steps=FAULT_STEP + 1)
    assert (result.outcome, files()) == ("skipped", before)
    assert result.vote.trouble.endswith("its weights are not finite")


def save_for(width, rank, step):
    return width, rank, step


@pytest.mark.parametrize(
    "save",
    [
        partial(save_for, 3, 3),
        partial(save_for, width=3, rank=3, step=7),
        lambda step, width=3, rank=3: (width, rank, step),
        lambda step, *, rank=3: (3, rank, step),
    ],
)
def test_a_survivor_is_rank_0_where_the_rank_is_a_bound_argument(save):
    with as_only_rank(save, 3, Ownership(os.path.dirname(os.__file__), "")):
        assert save(step=7) == (3, 0, 7)
    assert save(step=7) == (3, 3, 7)

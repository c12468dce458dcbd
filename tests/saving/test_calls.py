"""When real ranks call their save function, what state it sees, and what becomes of its files."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.waiting import wait_for

FAULT_STEP = 5  # as in forking_job.py


def no_veto():
    return ""


def old_files():
    """Writes an earlier checkpoint, and returns it."""
    Path("older").mkdir()
    for name in ("checkpoint.pt", "latest.txt", "older/weights.pt"):
        Path(name).write_text(f"the earlier {name}")
    return files()


def files():
    own = (path for path in Path().rglob("*") if path.is_file() and not path.name.startswith("after-"))
    return {str(path): path.read_bytes() for path in own if path.name not in ("store", "hanging")}


def after_the_fault(pair):
    """Waits until one rank hangs, or is gone and the other has noticed."""

    def happened():
        return Path("hanging").exists() or any(worker.error for worker in pair.ranks.workers)

    wait_for(happened, "the fault")
    return pair


@pytest.mark.parametrize("trait", ["ddp", "two optimizers", "scaler", "fsdp", "zero", "nccl"])
def test_all_ranks_save_between_two_steps_and_train_on(start, trait):
    pair = start(trait)
    pair.wait_for_steps(3)
    result = pair.attempt().together(no_veto, stops=False)
    assert (result.outcome, result.vote.trouble) == ("saved", "")
    saved = torch.load("checkpoint.pt")
    assert saved["step"] == saved["scheduled"] == result.step
    if trait != "zero":
        assert set(saved["updates"]) == {result.step - (trait == "scaler")}  # that has skipped a step
    if trait == "fsdp":
        assert sorted(os.listdir("sharded")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    pair.ranks.order("release")
    pair.wait_for_steps(result.step + 2)


def test_a_save_that_succeeds_leaves_only_its_own_files(start):
    old_files()
    pair = start()
    pair.wait_for_steps(3)
    result = pair.attempt().together(no_veto, stops=True)
    pair.ranks.confirm_files()
    pair.ranks.keep_files()
    assert (sorted(files()), Path("latest.txt").read_text()) == (
        ["checkpoint.pt", "latest.txt"],
        str(result.step),
    )


def test_a_save_that_raises_is_undone_and_training_goes_on(start):
    before = old_files()
    pair = start("save raises", "no barrier")
    pair.wait_for_steps(3)
    result = pair.attempt().together(no_veto, stops=False)
    assert (result.outcome, result.vote.stuck) == ("failed", False)
    assert result.vote.trouble == "on rank 0, the save function raised OSError: No space left on device"
    pair.ranks.undo_files()
    assert files() == before
    pair.ranks.order("release")
    pair.wait_for_steps(result.step + 2)


def test_a_rank_that_waits_for_a_failed_one_is_given_up(start, monkeypatch):
    monkeypatch.setattr("agent_plugin.saving.attempt.FAILURE_TIMEOUT", 0.5)
    pair = start("save raises")
    pair.wait_for_steps(3)
    result = pair.attempt().together(no_veto, stops=False)
    assert (result.outcome, result.vote.stuck, "OSError" in result.vote.trouble) == ("failed", True, True)


def test_a_save_that_outlasts_its_time_is_undone_once_its_worker_is_dead(start):
    before = old_files()
    pair = after_the_fault(start("save hangs", "rank 1 dies", "before backward"))
    result = pair.attempt(timeout=1.0).by_survivor()
    assert (result.outcome, result.vote.stuck) == ("timed_out", True)
    wait_for(lambda: Path("latest.txt").read_text() == str(result.step), "the function to write")
    pair.kill()
    pair.ranks.undo_files()
    assert files() == before


def test_nobody_saves_unless_every_rank_has_a_function(start):
    pair = start("only rank 0 registers")
    pair.wait_for_steps(3)
    result = pair.attempt().together(no_veto, stops=False)
    assert (result.outcome, result.vote.trouble) == ("skipped", "on rank 1, it has not called eb.on_save")
    pair.ranks.order("release")
    pair.wait_for_steps(pair.steps() + 2)


@pytest.mark.parametrize(
    ("fault", "place", "survivor", "step"),
    [
        ("rank 0 dies", "before backward", 1, FAULT_STEP - 1),
        ("rank 1 dies", "before backward", 0, FAULT_STEP - 1),
        ("rank 1 dies", "after the step", 0, FAULT_STEP),
        ("rank 1 hangs", "before backward", 0, FAULT_STEP - 1),
    ],
)
def test_a_survivor_saves_the_very_state_of_its_last_step(start, fault, place, survivor, step):
    pair = after_the_fault(start(fault, place))
    wait_for(Path(f"after-{step}.pt").exists, "rank 0 to finish its step")
    result = pair.attempt().by_survivor()
    assert (result.outcome, result.survivor, result.step) == ("saved", survivor, step)
    saved, expected = torch.load("checkpoint.pt"), torch.load(f"after-{step}.pt")
    assert (saved["step"], saved["scheduled"], saved["updates"]) == (step, step, [step])
    assert [name for name, value in expected["model"].items() if not value.equal(saved["model"][name])] == []
    assert saved["random"].equal(expected["random"])


@pytest.mark.parametrize(
    ("traits", "outcome", "why"),
    [
        (["in the optimizer"], "skipped", "it is inside an optimizer step"),
        (["before the scheduler"], "skipped", "may not have followed the last optimizer step"),
        (["after the step", "reduces a weight"], "skipped", "an unfinished collective may have changed"),
        (["before backward", "weights overflow"], "skipped", "its weights are not finite"),
        (["before backward", "zero"], "skipped", "its optimizer's state is sharded"),
        (["before backward", "fsdp"], "skipped", "its state may be sharded"),
        (["before backward", "save reduces"], "failed", "calls a collective (allreduce)"),
        (["before backward", "save by rank"], "failed", "rng_0.pt seems to be one of a file for each rank"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_in_doubt_the_last_checkpoint_stays(start, traits, outcome, why):
    before = old_files()
    pair = after_the_fault(start("rank 0 dies", *traits))
    wait_for(lambda: pair.ranks.workers[1].on_save["registered"].count >= 2, "the survivor's judgement")
    result = pair.attempt().by_survivor()
    assert result.outcome == outcome
    assert why in result.vote.trouble
    pair.ranks.undo_files()
    assert files() == before


def test_a_survivor_whose_collective_fails_while_it_saves_does_not_exit(start):
    pair = after_the_fault(start("rank 1 hangs", "before backward", "peer dies in the save"))
    wait_for(
        lambda: pair.monitor.has_waited(pair.ranks.workers[0], 0.5), "rank 0 to wait in its backward pass"
    )
    with ThreadPoolExecutor() as pool:
        result = pool.submit(pair.attempt().by_survivor)
        survivor = pair.ranks.workers[0]
        wait_for(
            lambda: "exiting" in survivor.on_save or not survivor.connection, "its backward pass to fail"
        )
        Path("proceed").touch()
    assert (result.result().outcome, torch.load("checkpoint.pt")["step"]) == ("saved", FAULT_STEP - 1)


def test_no_survivor_saves_on_nccl(start):
    pair = after_the_fault(start("nccl", "rank 1 hangs", "before backward"))
    result = pair.attempt().by_survivor()
    assert (result.outcome, "on NCCL" in result.vote.trouble, files()) == ("skipped", True, {})

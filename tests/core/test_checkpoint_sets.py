"""A checkpoint is the set of files that all ranks write for one step, and is good only when all are."""

import pytest

from elasticboard import events as ev
from elasticboard import state
from elasticboard.log.outline import Outliner
from tests.stories import Story


class Saves(Story):
    def save(self, path, step, outcome="ok", rank=0, content="weights", **more):
        return self.checkpoint(rank, "save", path, outcome, step, content=content, **more)

    def load(self, path, content="state", outcome="ok", **more):
        for rank in self.ranks:
            self.checkpoint(rank, "load", path, outcome, content=content, **more)
        return self

    def move(self, path, step, rank=0):
        began = next(
            item for item in reversed(self.records) if item.kind == "checkpoint_began" and item.rank == rank
        )
        return self.add(rank, ev.CheckpointMoved(rank, began.id, path, step))

    def folder(self, step, optimizer="ok"):
        self.save(f"/run/checkpoint-{step}/model.pt", step)
        return self.save(f"/run/checkpoint-{step}/optimizer.pt", step, optimizer, content="optimizer")

    def killed(self):
        for rank in self.ranks:
            self.add(rank, ev.WorkerExited(rank, 1, signal="SIGKILL"))
        return self.ends(action="restart")

    @property
    def rows(self):
        return [(item.path, item.step, item.status) for item in state.checkpoint_sets(self.job)]

    @property
    def good(self):
        found = state.last_good_checkpoint(self.job)
        return found and (found[0].path, found[1])


@pytest.mark.parametrize("outcome", ["interrupted", "failed", None, "never begun"])
def test_one_ranks_shard_spoils_the_whole(outcome):
    story = Saves(2).save("/step40_rank0.pt", 40).save("/step40_rank1.pt", 40, rank=1)
    story.pulse([0, 1], step=60).save("/step60_rank0.pt", 60)
    if outcome != "never begun":
        story.save("/step60_rank1.pt", 60, outcome, rank=1)
    newest, older = story.killed().rows
    assert (newest[1:], older) == ((60, "incomplete"), ("/step40_rank0.pt", 40, "good"))
    assert state.work_at_risk(story.job).steps == 20


def test_the_first_sharded_checkpoint_needs_every_rank_too():
    story = Saves(2).save("/step20_rank0.pt", 20)
    assert (story.good, story.save("/step20_rank1.pt", 20, rank=1).good) == (None, ("/step20_rank0.pt", 20))


def test_a_folder_is_good_once_it_has_what_the_last_one_had():
    story = Saves(1).folder(40).save("/run/checkpoint-60/model.pt", 60)
    assert story.rows[0][1:] == (60, "unfinished")
    assert story.good == ("/run/checkpoint-40", 40)
    story.save("/run/checkpoint-60/optimizer.pt", 60, content="optimizer")
    assert story.killed().good == ("/run/checkpoint-60", 60)


def test_a_kill_between_the_files_of_the_first_folder_leaves_nothing_good():
    assert Saves(1).save("/run/checkpoint-20/model.pt", 20).killed().good is None
    assert Saves(1).save("/run/checkpoint-20/model.pt", 20).pulse([0], step=21).killed().good


def test_a_file_that_comes_only_now_and_then_is_not_missed():
    story = Saves(1).save("/last.pt", 20).save("/best.pt", 20).save("/last.pt", 40).killed()
    assert story.good == ("/last.pt", 40)


@pytest.mark.parametrize("outcome", [None, "interrupted", "failed"])
def test_a_file_that_is_being_overwritten_is_not_good(outcome):
    story = Saves(1).save("/last.pt", 40).save("/last.pt", 60, outcome)
    assert (story.good, story.rows[1]) == (None, ("/last.pt", 40, "overwritten"))


def test_an_atomic_save_counts_from_its_rename():
    story = Saves(1).save("/new.pt", 20).move("/last.pt", 20).save("/new.pt", 40)
    assert story.good == ("/last.pt", 20)
    story.add(0, ev.CheckpointRemoved(0, "/last.pt", 40)).move("/last.pt", 40)
    assert story.good == ("/last.pt", 40)
    assert Saves(1).save("/last.pt.tmp", 20).killed().good is None


def test_one_rank_may_rename_the_folder_of_all():
    story = Saves(2).save("/tmp-20/rank1.pt", 20, rank=1).save("/tmp-20/rank0.pt", 20)
    assert story.move("/step-20/rank0.pt", 20).good == ("/step-20", 20)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bad_batch.pt", "other"),
        ("preds.pt", "other"),
        ("x.pt", "other"),
        ("last_hidden_state.pt", "other"),
        ("elastic_metrics.pt", "other"),
        ("nan_debug.pt", "state"),
        ("preds.pt", ""),
    ],
)
@pytest.mark.parametrize("outcome", ["ok", "failed"])
def test_other_saves_are_no_checkpoints(name, content, outcome):
    story = Saves(2).save("/last.pt", 40).save(f"/{name}", 57, outcome, rank=1, content=content)
    assert story.rows == [("/last.pt", 40, "good")]


def test_whatever_a_script_resumes_from_is_its_checkpoint():
    story = Saves(1).trains(30).save("/term.pt", 30, content="other").killed()
    assert story.good is None
    story.new_round(1).load("/term.pt", content="other").trains(5)
    assert (story.good, state.current_step(story.job)) == (("/term.pt", 30), 35)


@pytest.mark.parametrize(("beside", "content"), [("/last.pt", "state"), ("/losses.pt", "other")])
def test_a_numbered_file_stays_good_when_one_beside_it_is_overwritten(beside, content):
    story = Saves(1).save("/step40.pt", 40, content="state").save(beside, 40, content=content)
    story.save("/step60.pt", 60, content="state").save(beside, 60, "interrupted", content=content)
    assert story.killed().rows == [(beside, 60, "incomplete"), ("/step40.pt", 40, "good")]


def test_a_model_needs_the_optimizer_of_its_own_step():
    story = Saves(1).save("/model40.pt", 40).save("/optimizer.pt", 40, content="optimizer")
    assert story.save("/optimizer.pt", 60, "interrupted", content="optimizer").good is None


def test_all_parts_of_a_split_model_are_needed():
    story = Saves(1).save("/step-40/model_part0.pt", 40).save("/step-40/model_part1.pt", 40)
    assert story.save("/step-60/model_part0.pt", 60).killed().good == ("/step-40", 40)


def test_bare_weights_do_not_outrank_a_checkpoint_unless_the_job_ends_with_them():
    story = Saves(1).save("/last.pt", 40, content="state").save("/best.pt", 60)
    assert (story.rows[0][2], story.good) == ("weights only", ("/last.pt", 40))
    assert story.ends("finished", "succeed").good == ("/best.pt", 60)


def test_a_background_save_has_the_step_that_it_holds_and_is_not_done_by_the_next_step():
    story = Saves(1).save("/40/model.pt", 44, background=True, own_step=40)
    story.save("/40/optimizer.pt", 44, content="optimizer", background=True)
    story.save("/60/model.pt", 63, background=True, own_step=60).pulse([0], step=66)
    assert story.good == ("/40", 40)


def test_training_on_from_a_checkpoint_proves_it_good():
    story = Saves(1).folder(20).killed().new_round(1).load("/run/checkpoint-20/model.pt", "weights")
    assert story.trains(10).good == ("/run/checkpoint-20", 20)


def test_a_failure_after_a_checkpoint_has_loaded_is_not_blamed_on_it():
    story = Saves(1).folder(20).killed().new_round(1).load("/run/checkpoint-20/model.pt", "weights")
    assert story.raises([0], "OutOfMemoryError", "CUDA", at=12).ends().findings[0].kind == "out_of_memory"


def test_the_step_of_pretrained_weights_gives_way_to_the_scripts_own():
    story = (
        Saves(1).load("/v1.ckpt", "weights", own_step=470_000).trains(20).save("/last.pt", 20, own_step=20)
    )
    assert state.current_step(story.job) == 20


def test_a_deleted_checkpoint_is_not_good():
    story = Saves(1).folder(20).folder(40).add(0, ev.CheckpointRemoved(0, "/run/checkpoint-40", 45))
    assert (story.rows[0][2], story.good) == ("deleted", ("/run/checkpoint-20", 20))


def test_a_copy_from_a_temporary_file_is_the_save():
    story = Saves(1).save("/tmp/tmpa1b2", 20).save("/nfs/last.ckpt", 20)
    assert story.add(0, ev.CheckpointRemoved(0, "/tmp/tmpa1b2", 20)).good == ("/nfs/last.ckpt", 20)


def test_without_counted_steps_the_checkpoints_are_still_told_apart():
    story = Saves(1).save("/10/optimizer.pt", 0, size=9000)
    for name in ("scheduler.pt", "optimizer.pt", "rng_state_0.pth"):
        story.save(f"/20/{name}", 0)
    assert [path for path, _, status in story.rows if status == "good"] == ["/20", "/10/optimizer.pt"]


@pytest.mark.parametrize(
    ("path", "loaded", "numbered", "step"),
    [
        ("/old/last.pt", {"content": "weights", "own_step": 40}, None, 40),
        ("/old/last.pt", {"content": "state"}, ev.StepNumbered(0, 1, 41, "optimizer"), 40),
        ("/old/checkpoint-40/optimizer.pt", {}, ev.StepNumbered(0, 0, 40, "transformers"), 40),
        ("/v1.ckpt", {"content": "weights", "own_step": 470_000}, ev.StepNumbered(0, 1, 1, "optimizer"), 0),
    ],
)
def test_a_new_job_goes_on_from_an_earlier_jobs_checkpoint(path, loaded, numbered, step):
    story = Saves(1).load(path, **loaded)
    if numbered:
        story.add(0, numbered)
    assert (story.trains(5).good, state.current_step(story.job)) == ((path, step), step + 5)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/home/me/.cache/hub/model.safetensors", "weights"),
        ("/checkpoints/resnet50.pth", "weights"),
        ("/data/epoch3.pt", "other"),
    ],
)
def test_pretrained_weights_and_data_are_no_resume(path, content):
    assert Saves(1).load(path, content).trains().good is None


def test_a_restart_loop_on_an_incomplete_folder_says_which_to_resume_from():
    story = Saves(2, max_restarts=2).trains(60).folder(40).folder(60, "interrupted").killed()
    for action in ("restart", "fail"):
        story.new_round(2).load("/run/checkpoint-60/model.pt", "weights")
        story.raises([0, 1], "FileNotFoundError", "trainer_state.json", at=12).ends(action=action)
    finding = story.verdict
    assert (finding.kind, finding.count, finding.active) == ("checkpoint_incomplete", 2, True)
    assert (
        finding.advice == "Delete or rename /run/checkpoint-60, and resume from /run/checkpoint-40 (step 40)."
    )
    assert "rank 0 was killed by SIGKILL while it wrote optimizer.pt" in finding.evidence[0]


def test_an_incomplete_folder_that_another_job_left_is_named_too():
    story = Saves(1).add(0, ev.CheckpointInspected(0, "/run/step-60", ("optimizer.pt",), "/run/step-40"))
    finding = story.raises([0], "FileNotFoundError", "optimizer.pt", at=12).ends().verdict
    assert finding.advice == "Delete or rename /run/step-60, and resume from /run/step-40."


def test_a_job_that_dies_in_a_save_is_not_still_writing():
    story = Saves(2).trains(60).save("/last.pt", 40).save("/last.pt", 60, None)
    story.blocked([1], "all_reduce", 61).snapshot([0], [], step=60)
    assert "is writing a checkpoint" in story.findings[0].summary
    [finding] = story.later(20).findings
    assert (finding.kind, finding.severity, finding.active) == ("checkpoint_incomplete", "error", True)


def test_an_outline_keeps_any_ranks_save_that_went_wrong():
    story = Saves(2).save("/a1.pt", 20, rank=1).save("/b1.pt", 40, "interrupted", rank=1)
    kept = [item for item in Outliner().pick(story.records) if item.kind.startswith("checkpoint")]
    assert [item.path for item in kept] == ["/b1.pt"] * 2

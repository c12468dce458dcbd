"""One scenario for each way of getting evidence. benchmarks/diagnosis.py runs them all."""

import pytest

from benchmarks import diagnosis
from benchmarks.answers import ANSWERS
from elasticboard.scenarios import SCENARIOS


@pytest.mark.parametrize(
    "name",
    [
        "hidden_exception",
        "new_group_members_only",
        "send_ring_two_ranks",
        "dataloader_lock",
        "gil_held",
        "stopped_rank",
        "own_master_port",
        "dtype_mismatch",
        "segfault",
        "early_exit",
        "truncated_checkpoint",
        "straggler",
        "stale_size_after_rescale",
        "checkpoint_name_race",
        "healthy_async",
    ],
)
def test_the_verdict_is_right(site, name):
    result = diagnosis.run(name, "log")
    assert result.complaint == "", "\n".join(map(str, result.moment.findings))


def test_every_scenario_has_a_script_and_an_answer():
    assert ANSWERS.keys() == SCENARIOS.keys() - {"train"}
    assert all(scenario.path.is_file() for scenario in SCENARIOS.values())

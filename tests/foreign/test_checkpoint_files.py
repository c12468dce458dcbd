"""Frameworks write a checkpoint as several files."""

import pytest

from elasticboard.state import last_good_checkpoint
from tests.stories import Story


@pytest.mark.parametrize(("step", "path"), [(20, "/20/optimizer.pt"), (0, "/20/rng_state_0.pth")])
def test_the_largest_file_of_the_last_step_stands_for_the_checkpoint(step, path):
    story = Story(1).checkpoint(0, "save", "/10/optimizer.pt", step=step // 2, size=9000)
    for name, size in {"scheduler.pt": 10, "optimizer.pt": 8000, "rng_state_0.pth": 14}.items():
        story.checkpoint(0, "save", f"/20/{name}", step=step, size=size)
    assert last_good_checkpoint(story.job)[0].path == path

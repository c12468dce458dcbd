"""The files in docs/recipes."""

import json
import tempfile
from pathlib import Path

import pytest

from elasticboard.cli import main
from tests.cluster.hosts import need_root
from tests.cluster.slurm import PROGRAMS, Slurm
from tests.real.conftest import finds

RECIPES = Path(__file__).parents[2] / "docs/recipes"


@pytest.fixture
def slurm(site):
    need_root(*PROGRAMS)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # its sockets' paths must be short
        slurm = Slurm(Path(folder))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.close()


def test_a_hang_under_slurm_is_diagnosed_from_the_login_side(site, slurm, capsys):
    script = site.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """)
    number = slurm.run("sbatch", "--parsable", "--job-name=my model", RECIPES / "train.sbatch", script)
    finds(site.feed, "collective_mismatch")
    assert main(["diagnose", "--json", "--job", f"my-model-{number}"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["state"], printed["findings"][0]["culprits"]) == ("hung", [1])
    assert (site.moment.job.name, list(site.moment.job.nodes)) == (f"my model-{number}", ["n1", "n2"])
    slurm.cancel_all()
    assert site.moment.state == "stopped"

"""One job's damaged job.json costs nothing: not that job, the others, or which of them is the newest."""

import json
import os
import time
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import open_log
from elasticboard.server.metrics import metrics
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer
from tests.board.builder import START, recovered

ODD_VALUES = ["1e300", "-1e300", "1e999", "NaN", "9" * 400, "9e10", "-5", '"today"', "null", "true", "[]"]
ODD_TEXTS = [
    *(f'{{"format": "elasticboard", "version": 1, "created": {value}}}' for value in ODD_VALUES),
    *(f'{{"format": "elasticboard", "version": {value}}}' for value in ("1e300", '"1"', "null", "-1")),
    *("", "[]", "7", "{}", '{"format": 3}', '{"format": "other", "version": 1}', "[" * 100_000, "\xff\0"),
]
DAMAGES = {text[-24:]: lambda path, text=text: path.write_text(text, "latin-1") for text in ODD_TEXTS} | {
    "folder": Path.mkdir,
    "pipe": os.mkfifo,
    "loop": lambda path: path.symlink_to(path.name),
    "unreadable": lambda path: path.touch(0),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=map(ascii, DAMAGES))
def test_every_reader_gets_past_an_odd_header(damage, tmp_path, capsys):
    log = tmp_path / "log"
    for name in ("odd", "sound"):
        recovered().add(30, "", ev.JobEnded("stopped")).write(log, name)
    (log / "odd/job.json").unlink()
    damage(log / "odd/job.json")
    for path in log.glob("odd/*.jsonl"):
        os.utime(path, (START, START))

    assert main(["jobs", str(log)]) == 0
    assert time.strftime("%Y-%m-%d", time.localtime(START)) in capsys.readouterr().out
    assert main(["jobs", str(log), "--json"]) == 0
    listed = [(row["job"], row["state"]) for row in json.loads(capsys.readouterr().out)]
    assert listed == [("sound", "stopped"), ("odd", "stopped")]
    assert (eb.open(log).id, eb.open(log, "odd").world_size) == ("sound", 2)
    catalog = Catalog(open_log(log))
    assert Viewer(catalog, Focus(view="jobs"), origin="page").draw().html.count("<b>mnist</b>") == 2
    assert b'job_id="odd"' in metrics(catalog)
    assert main(["prune", str(log), "--older-than", "1d"]) == 0
    assert open_log(log).jobs() == []

"""A log reads the same however it was collected and saved."""

import bz2
import gzip
import json
import lzma
import re

import pytest

from elasticboard.importers import limits
from elasticboard.importers.text.lines import BLOCK
from tests.importers.reading import SAMPLES, gist, told


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "cp1252 with curly quotes": lambda text: re.sub(r'"([^"\n]*)"', r"“\1”", text).encode(
        "cp1252", "replace"
    ),
    "curly quotes, no indentation": lambda text: each_line(str.strip)(re.sub(r'"([^"\n]*)"', r"“\1”", text)),
    "cp1252 after much plain text": lambda text: (
        "step 1\n" * 30_000 + re.sub(r'"([^"\n]*)"', r"“\1”", text)
    ).encode("cp1252", "replace"),
    "cut inside a character": lambda text: f"██\n{text}".encode()[1:],
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "colour": each_line(
        lambda line: "\x1b[1;31m" + line.replace("Error", "\x1b[35mError\x1b[0m") + "\x1b[0m"
    ),
    "srun": each_line(" 1: {}".format),
    "kubectl": each_line("[pod/train-worker-0/pytorch] 2026-03-02T11:20:00.123456789Z {}".format),
    "containerd": each_line("2026-03-02T11:20:00.123456789+01:00 stderr F {}".format),
    "compose": each_line("trainer-1  | {}".format),
    "docker json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "pdsh": each_line("10.0.0.4: {}".format),
    "ray": each_line("\x1b[36m(Worker pid=71, ip=10.0.0.4)\x1b[0m {}".format),
    "timestamps": each_line("[2026-03-02 11:20:00,123] {}".format),
    "ts": each_line("Mar 02 11:20:00 {}".format),
    "journal": each_line("Mar 02 11:20:00 gpu-a torchrun[4021]: {}".format),
    "stern": each_line("train-worker-0 pytorch {}".format),
    "quoted": each_line("> {}".format),
    "indented": each_line("    {}".format),
    "progress bars": each_line("\r 41%|████      | 41/100 [00:09<00:13,  4.4it/s]\r{}".format),
    "other output between": each_line("{}\nstep 7 loss 0.31".format),
    "prose": "It hangs with ValueError: no idea.\nRank 7 is fine.\n```\n{}```\nAny hints? Thanks!\n".format,
    "across blocks": lambda text: "x" * 63 + "\n" + ("y" * 63 + "\n") * (BLOCK // 64 - 4) + text,
    "after a very long line": lambda text: "x" * (9 * limits.MAX_LINE) + "\n" + text,
    "after a hole": lambda text: "\0" * 9000 + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_reads_the_same(form):
    clean = {name: gist(told(text)) for name, text in SAMPLES.items()}
    assert {name: gist(told(FORMS[form](text))) for name, text in SAMPLES.items()} == clean


def test_line_numbers_are_an_editors_despite_progress_bars_and_long_lines():
    text = "\r 41%|█ | 41/100" * 20_000 + "\n" + "x" * 200_000 + "\r\n" + SAMPLES["watchdog"]
    assert told(text).job.round.snapshots[0].read_from == "node0.log:3"


def test_two_ranks_on_one_line():
    text = SAMPLES["watchdog"]
    assert gist(told(text.replace("\n\n[rank2]", "\n 41%|█ | 41/100[rank2]"))) == gist(told(text))


def test_a_gzip_file_that_breaks_off_gives_what_it_has_and_says_so():
    filler = "".join(f"step {step}\n" for step in range(50_000))
    seen = told(gzip.compress((SAMPLES["watchdog"] + filler).encode())[:-9000])
    assert (seen.findings[0].culprits, "breaks off" in seen.job.imported.notes[0]) == ([2], True)

"""Fuzzes the importers, and all that is done with their events, with atheris (`pip install atheris`).

python -m benchmarks.fuzz_importers text|dumps -max_total_time=120
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

SEPARATOR = b"\n--next-file--\n"


def exercise(contents, folder: Path, drawn: bool = True) -> int:
    """The exit code of `diagnose` for these files. Any exception is a bug."""
    from elasticboard.events.codec import encode
    from elasticboard.log import LogError
    from elasticboard.reading.feed import Feed
    from elasticboard.views.report import report

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for rank, content in enumerate(contents):
        (folder / f"rank_{rank}").write_bytes(content)
    try:
        moment = Feed.open(folder).refresh()
    except LogError:
        return 2
    encode([moment.findings, moment.state, *map(str, moment.findings)])
    assert all(
        0 <= rank < moment.job.world_size for item in moment.findings if item.active for rank in item.culprits
    )
    if drawn and moment.job.world_size < 1000:
        report(moment)
    return int(any(item.active and item.severity == "error" for item in moment.findings))


def seeds(kind):
    from benchmarks.simulated_dumps import FAULTS, faulty_job
    from tests.importers.reading import SAMPLES
    from tests.importers.test_text import CASES

    if kind == "text":
        return [text.encode()[-6000:] for text in (*SAMPLES.values(), *(case[0] for case in CASES.values()))]
    jobs = [
        faulty_job(0, fault, tensor=2, stages=2, replicas=1, steps=2, microbatches=1)[0] for fault in FAULTS
    ]
    savers = (lambda dump: pickle.dumps(dump, 2), lambda dump: json.dumps(dump).encode())
    return [SEPARATOR.join(map(save, job.dumps(only_active=True))) for job in jobs for save in savers]


def main():
    import atheris

    with atheris.instrument_imports(include=["elasticboard"]):
        import elasticboard.reading.feed  # noqa: F401
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        for index, seed in enumerate(seeds(sys.argv[1])):
            (corpus / str(index)).write_bytes(seed)

        def one(data):
            exercise(data.split(SEPARATOR)[:8], Path(scratch, "files"), drawn=len(data) % 16 == 0)

        atheris.Setup([sys.argv[0], str(corpus), "-timeout=10", "-rss_limit_mb=1000", *sys.argv[2:]], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

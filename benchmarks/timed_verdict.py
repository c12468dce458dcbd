"""Times one verdict on a log, with whichever elasticboard is on the path. scale.py runs it for a checkout."""

import json
import sys
import time

import elasticboard
from elasticboard.reading.feed import Feed


def main() -> None:
    began = time.process_time()
    moment = Feed.open(sys.argv[1]).refresh()
    read = time.process_time()
    findings = moment.findings
    result = {
        "package": elasticboard.__file__,
        "reading": read - began,
        "judging": time.process_time() - read,
        "culprits": findings[0].culprits if findings else [],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

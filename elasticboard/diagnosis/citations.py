"""The process groups and collectives that a finding names."""

import re

from elasticboard.events import Finding

# The inverse of `phrases.group_name`, with the position that may stand before it.
_CITATION = re.compile(r"(?:(?:#|[Cc]ollective )(\d+) )?of (?:the default group|group ([^\s,;:]*[^\s,;:.]))")


def cited_groups(finding: Finding) -> dict[str, int | None]:
    """Each group that it names, in order, with the position of the collective if it names one.

    They are read from its text, since that is all that the log keeps of a finding that a node reported.
    """
    cited: dict[str, int | None] = {}
    for text in (finding.summary, *finding.evidence):
        for position, name in _CITATION.findall(text):
            group = name or "0"
            if cited.get(group) is None:
                cited[group] = int(position) if position else None
    return cited

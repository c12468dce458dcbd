"""Finds the names of the groups that a recorder's counters list only by number."""

from collections import Counter

GroupKey = tuple[str, int]  # a recorder, and its number for a group


class GroupNames:
    """Maps a backend's group numbers to names, by the recorder's entries and the order of creation.

    Groups that torch makes unseen, by splitting or for debugging, shift the later numbers up.
    """

    def __init__(self) -> None:
        self._created: Counter[str] = Counter()  # by recorder
        self._by_order: dict[GroupKey, str] = {}
        self._seen: dict[GroupKey, str] = {}
        self._confirmed: dict[str, int] = {}  # by recorder: the highest number that an entry has confirmed

    def created(self, recorder: str, name: str) -> None:
        """Notes a new group of which this rank is a member."""
        self._by_order[recorder, self._created[recorder]] = name
        self._created[recorder] += 1

    def seen(self, key: GroupKey, name: str) -> None:
        """Notes the number and the name in an entry."""
        recorder, number = key
        self._seen[key] = name
        confirmed = self._confirmed.get(recorder, -1)
        if self._by_order.get(key) == name:
            self._confirmed[recorder] = max(number, confirmed)
        else:
            for later in range(confirmed + 1, self._created[recorder]):
                self._by_order.pop((recorder, later), None)

    def likely(self, key: GroupKey) -> str:
        """Returns the group's name, if need be by the order of creation alone, or an empty string."""
        return self._seen.get(key) or self._by_order.get(key, "")

    def certain(self, key: GroupKey) -> str:
        """Returns the group's name if an entry of this group or of a later one bears it out."""
        recorder, number = key
        if key in self._seen or number <= self._confirmed.get(recorder, -1):
            return self.likely(key)
        return ""

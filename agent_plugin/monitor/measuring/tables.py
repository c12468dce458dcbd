"""Packs the values of a node's ranks into the tables of the log."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent_plugin.monitor.measuring.samples import Name, Sample
from elasticboard.events import Table
from elasticboard.events.measurements import Holds, Number, to_number

ROUNDED_DIGITS = 6  # significant ones, of a curve that is thinned anyway
TIME_DIGITS = 4  # of a duration; the rest is noise


class Piece(NamedTuple):
    """Some values of one rank and name."""

    rank: int
    name: Name
    holds: Holds
    samples: Sequence[Sample]
    exact: bool


def _numbers(piece: Piece) -> tuple[Number, ...]:
    values = [sample.value for sample in piece.samples]
    if values.count(values[0]) == len(values) > 1:  # as a learning rate often is
        return _numbers(piece._replace(samples=piece.samples[:1])) * len(values)
    is_time = piece.name.is_time
    if is_time or not piece.exact:
        form = f".{TIME_DIGITS if is_time else ROUNDED_DIGITS}g"
        values = [value if value.is_integer() else float(format(value, form)) for value in values]
    return tuple(map(to_number, values))


def pack(pieces: Iterable[Piece], now: float) -> tuple[Table, ...]:
    """Returns as few tables as hold these pieces. `now` is the monotonic time of their record."""
    # Ranks that have a name at the same steps go together, and then names that the same ranks have.
    columns: defaultdict[tuple[Name, Holds, tuple[int, ...]], list[Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.samples:
            columns[piece.name, piece.holds, tuple(sample.step for sample in piece.samples)].append(piece)
    tables: dict[tuple[object, ...], Table] = {}
    for (name, holds, steps), column in columns.items():
        ranks, own_steps = tuple(piece.rank for piece in column), name.kind == "script_step"
        key = ranks, steps, holds, own_steps
        if key not in tables:
            ago = tuple(round(now - sample.time, 3) for sample in column[0].samples)
            tables[key] = Table(ranks, steps, ago, {}, holds, own_steps)
        rows = list(map(_numbers, column))
        all_equal = rows.count(rows[0]) == len(rows)
        tables[key].values[name.text] = rows[0] if all_equal else tuple(item for row in rows for item in row)
    return tuple(tables.values())

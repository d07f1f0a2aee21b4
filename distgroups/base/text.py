"""Short ways to write many names, ranks and large numbers."""

from __future__ import annotations

import difflib
import heapq
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_MAX_CANDIDATES = 300
_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?![^.])")


def spans(numbers: Iterable[int], dash: str = "-", comma: str = ", ") -> str:
    """Write 0, 1, 2, 5 as ``0-2, 5``."""
    runs: list[range] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    parts = [str(run.start) if len(run) == 1 else f"{run.start}{dash}{run[-1]}" for run in runs]
    if len(parts) > 8:
        parts = [*parts[:6], "...", parts[-1]]
    return comma.join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = set(ranks)
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {spans(ranks)}"


def template(name: str) -> str:
    """A name with ``*`` for each index."""
    return _INDEX.sub("*", name)


def fold(names: Iterable[str]) -> list[str]:
    """Fold names that differ only in their indices: ``layers.{0..31}.mlp.weight``."""
    families: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        words = tuple(_INDEX.split(name))
        families[words].add(tuple(map(int, _INDEX.findall(name))))
    return [line for words, indices in families.items() for line in _fold_family(words, indices)]


def _fold_family(words: tuple[str, ...], indices: set[tuple[int, ...]]) -> list[str]:
    """`words` are the text around the indices, and `indices` has the numbers in each name."""
    axes = [set(axis) for axis in zip(*indices, strict=True)]
    if math.prod(map(len, axes)) != len(indices):  # not every combination exists, so braces would invent some
        by_inner_indices = defaultdict(set)
        for index in sorted(indices):
            _, *inner = index
            by_inner_indices[tuple(inner)].add(index)
        return [line for part in by_inner_indices.values() for line in _fold_family(words, part)]
    line, *later_words = words
    for axis, word in zip(axes, later_words, strict=True):
        numbers = spans(axis, "..", ",")
        line += numbers if len(axis) == 1 else "{" + numbers + "}"
        line += word
    return [line]


def listing(items: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    shown = list(items[:limit])
    if len(items) > limit:
        shown.append(f"and {len(items) - limit} more")
    return separator.join(shown)


def name_list(names: Iterable[str], limit: int = 5) -> str:
    return listing(fold(names), limit)


class Problem(NamedTuple):
    name: str
    reason: str


def by_reason(reasons: Iterable[tuple[str, str]]) -> list[str]:
    """One line a reason, with the names that it applies to."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons:
        names_by_reason[reason].append(name)
    lines = []
    for reason, names in names_by_reason.items():
        folded = name_list(names, 3)
        lines.append(f"{folded}: {reason}" if reason else folded)
    return lines


def bullets(lines: Sequence[str], limit: int = 8) -> str:
    return "\n  " + listing(lines, limit, "\n  ") + "\n"


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence with the near misses of `word`, or nothing."""
    candidates = list(known)
    if len(candidates) > _MAX_CANDIDATES:
        candidates = _shortlist(word, candidates)
    close = difflib.get_close_matches(word, candidates, n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def _shortlist(word: str, candidates: list[str]) -> list[str]:
    """Those that hold the most fragments of the word. difflib takes a hundred times as long over each."""
    length = 4 if len(word) > 12 else 2
    starts = range(0, min(len(word), 200), length // 2)
    fragments = [word[start : start + length] for start in starts]

    def likeness(candidate: str) -> int:
        return sum(map(candidate.__contains__, fragments)) - abs(len(candidate) - len(word))

    return heapq.nlargest(_MAX_CANDIDATES, candidates, key=likeness)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def format_count(number: float) -> str:
    """Write 1,500,000 as ``1.5M``."""
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return str(int(number))


def byte_size(number: float) -> str:
    for size, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if number >= size:
            return f"{number / size:.1f} {unit}"
    return f"{int(number)} B"


def format_value(option: Any) -> str:
    """An option's value, with a float cut to six digits."""
    return f"{option:.6g}" if isinstance(option, float) else str(option)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], width: int = 100) -> str:
    """Lay out plain text in columns. Cells are never read as markup, and wrap instead of being cut."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(title), overflow="fold") for title in header)
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(Text, row))
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

"""Whether what a run will write fits on the disks that it will write to."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantship.errors import Problem
from quantship.files import nearest_existing
from quantship.text import listed, size_text


def disk_problems(writes: Sequence[tuple[Path, int]]) -> Iterator[Problem]:
    by_disk: dict[int, list[tuple[Path, int]]] = defaultdict(list)
    for folder, size in writes:
        if size:
            by_disk[nearest_existing(folder).stat().st_dev].append((folder, size))
    for shares in by_disk.values():
        needed = sum(size for _, size in shares)
        free = shutil.disk_usage(nearest_existing(shares[0][0])).free
        if needed > free:
            yield Problem(
                f"the run needs about {size_text(needed)} on this disk, which has "
                f"{size_text(free)} free",
                listed(dict.fromkeys(folder for folder, _ in shares)),
                "Run `quantship gc`, free some space, or choose another `--store` or `to`.",
                "disk",
            )

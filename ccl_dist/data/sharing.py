"""One piece of work, shared by whichever processes ask for it: ranks, the tasks of an array, or separate commands.

The first to come writes the plan, which lists the items to be done, such as the positions of images. The plan is cut
into parts. Each part has a lock, so no two processes do the same part. The locks are the operating system's, so a part
whose worker is killed is free again at once.
"""

import io
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import Timeout

from ccl_dist.core.arrays import Ints
from ccl_dist.core.storage import fingerprint, locked, write_bytes

PLAN = "plan.npy"
SMALLEST_PART = 256
MOST_OF_THE_REST = 1 / 8
"""A part takes at most this share of the items that follow the earlier parts."""


@dataclass(frozen=True)
class Plan:
    """A list of items to work on, cut into parts that processes claim one at a time."""

    folder: Path
    """This folder has the list of items, and for each part a scratch folder and, once it is done, a mark."""
    parts: list[Ints]
    is_new: bool
    """Whether this process made the plan, and did not join one that was under way."""

    @classmethod
    def in_folder(cls, root: Path, items_to_do: Callable[[], Ints], part_size: int) -> "Plan":
        """Return the plan that is under way in `root`, or else write a new one for what `items_to_do` returns.

        A part has at most `part_size` items.
        """
        root.mkdir(parents=True, exist_ok=True)
        with locked(root / "lock"):
            for path in root.glob(f"*/{PLAN}"):
                with suppress(OSError, ValueError, EOFError):
                    parts = _divided(np.load(path, allow_pickle=False), part_size)
                    if path.parent.name == fingerprint(*parts):  # or its marks are those of other parts
                        return cls(path.parent, parts, is_new=False)

            items = items_to_do()
            parts = _divided(items, part_size)
            folder = root / fingerprint(*parts)
            if len(items):
                shutil.rmtree(folder, ignore_errors=True)
                content = io.BytesIO()
                np.save(content, items)
                write_bytes(folder / PLAN, content.getvalue())
        return cls(folder, parts, is_new=True)

    def carry_out(self, work: Callable[[Ints, Path], None], on_done: Callable[[Ints], None]) -> None:
        """Do each part that is free, and then wait for the rest. `work` gets a part, and a folder for scratch files.

        This process calls `on_done` for every part once that is done, whichever process did it. At the end, the plan's
        files are removed.
        """

        def finish(number: int, waits: bool) -> None:
            with self._claimed(number, waits) as scratch:
                if scratch:
                    work(self.parts[number], scratch)
                    (self.folder / f"{number}.done").touch()
            on_done(self.parts[number])

        passed_over: deque[int] = deque()  # the parts that other processes had claimed when we came to them
        for number in range(len(self.parts)):
            try:
                finish(number, waits=False)
            except Timeout:
                passed_over.append(number)
            while passed_over and self.is_done(passed_over[0]):  # or our progress would show only our own share
                on_done(self.parts[passed_over.popleft()])
        for number in passed_over:
            finish(number, waits=True)

        with locked(self.folder.parent / "lock"):
            (self.folder / PLAN).unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            for number in range(len(self.parts)):
                self._lock(number).unlink(missing_ok=True)

    def is_done(self, number: int) -> bool:
        """Return whether a part is done. The plan is removed once all parts are, so without a plan every part is."""
        return (self.folder / f"{number}.done").exists() or not (self.folder / PLAN).exists()

    def _lock(self, number: int) -> Path:
        """Return the path of a part's lock. It is outside the plan's folder, which another process may be removing."""
        return self.folder.with_name(f"{self.folder.name}-{number}.lock")

    @contextmanager
    def _claimed(self, number: int, waits: bool) -> Iterator[Path | None]:
        """Hold a part's lock and yield its scratch folder, or yield None if the part is done.

        If another process holds the lock, this waits for it if `waits` is true, and otherwise raises `Timeout`.
        """
        if self.is_done(number):
            yield None
            return
        with locked(self._lock(number), timeout=-1 if waits else 0):
            if self.is_done(number):
                yield None
                return
            scratch = self.folder / str(number)
            scratch.mkdir(exist_ok=True)
            yield scratch


def _divided(items: Ints, part_size: int) -> list[Ints]:
    """Cut the items into parts of `part_size`. The last parts are smaller, so that the workers finish together."""
    parts = []
    while len(items):
        size = min(part_size, max(SMALLEST_PART, int(len(items) * MOST_OF_THE_REST)))
        parts.append(items[:size])
        items = items[size:]
    return parts

"""Many requests at once, since an object store is slow to answer each."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    action: Callable[[Item], Result], items: Iterable[Item], threads: int = 16
) -> list[Result]:
    """The results, in the order of `items`."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(action, items))

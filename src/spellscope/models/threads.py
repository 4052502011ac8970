"""Independent pieces of work, one to a core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch


def on_each_core[Item](work: Callable[[Item], object], items: Sequence[Item], most: int) -> None:
    """Share out torch's threads among at most `most` workers, which take `items` in turn.

    Threads that split one small product all wait for the slowest, so a busy neighbour on one core
    would hold up every core.
    """
    threads = torch.get_num_threads()
    workers = max(min(threads, len(items), most), 1)
    pool = ThreadPoolExecutor(workers, "", torch.set_num_threads, (threads // workers,))
    try:
        list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

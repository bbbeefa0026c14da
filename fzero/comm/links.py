"""The connections that carry votes. Rank r has one to each rank r ± 1, r ± 2, r ± 4 and so on, modulo n.

Whatever travels on them reaches all n ranks in ⌈log₂ n⌉ hops. gloo's own collectives take 2(n - 1) hops round
a ring, and its groups connect every pair of ranks.
"""

import pickle
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fzero._torch import lazy_gloo


class Links:
    """All ranks make these together, and then call the same methods in the same order."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.backend = rank, size, lazy_gloo(store, rank, size, timeout)
        self._distances = [1 << power for power in range((size - 1).bit_length())]
        peers = {(rank + sign * distance) % size for distance in self._distances for sign in (1, -1)}
        # Connecting blocks. One order of all pairs rules out a deadlock, and in this one few pairs wait.
        self.peers = sorted(peers, key=lambda peer: (gap := abs(peer - rank), min(peer, rank) // gap % 2))
        for peer in self.peers:
            self._hop(np.zeros(1), peer, np.zeros(1), peer)

    def maximum(self, numbers: np.ndarray) -> np.ndarray:
        """The greatest of each element over the ranks. It does no harm that some are counted twice."""
        received = np.empty_like(numbers)
        for distance in self._distances:
            self._hop(numbers, self.rank - distance, received, self.rank + distance)
            numbers = np.maximum(numbers, received)
        return numbers

    def all_gather(self, row: np.ndarray) -> np.ndarray:
        """Every rank's `row`, by rank. All have one length."""
        table = np.empty((self.size, len(row)), row.dtype)  # row i is that of rank `self.rank + i`
        table[0] = row
        for distance in self._distances:
            wanted = table[distance : 2 * distance]
            self._hop(table[: len(wanted)], self.rank - distance, wanted, self.rank + distance)
        return np.roll(table, self.rank, axis=0)

    def exchange(self, value: object) -> list[Any]:
        """Like `all_gather`, for anything that can be pickled."""
        known = [pickle.dumps(value)]
        for distance in self._distances:
            known += self._pass(known[: self.size - distance], self.rank - distance, self.rank + distance)
        return [pickle.loads(known[(rank - self.rank) % self.size]) for rank in range(self.size)]

    def collect(self, value: object) -> list[Any]:
        """On rank 0 every rank's `value`, and elsewhere an empty list."""
        known = [pickle.dumps(value)]
        for distance in self._distances:
            if self.rank & distance:
                self._pass(known, self.rank - distance, None)
                return []
            if self.rank + distance < self.size:
                known += self._pass(None, None, self.rank + distance)
        return list(map(pickle.loads, known))

    def first(self, value: Any) -> Any:
        """Rank 0's `value`."""
        for distance in self._distances:
            if distance <= self.rank < 2 * distance:
                value = self._pass(None, None, self.rank - distance)
            elif self.rank < distance < self.size - self.rank:
                self._pass(value, self.rank + distance, None)
        return value

    def _pass(self, value: object, target: int | None, source: int | None) -> Any:
        """Sends `value` to `target`, and returns what `source` has sent. Each length goes ahead."""
        sent, length = np.frombuffer(bytearray(pickle.dumps(value)), np.uint8), np.zeros(1, np.int64)
        self._hop(np.array([len(sent)], np.int64), target, length, source)
        received = np.empty(length[0], np.uint8)
        self._hop(sent, target, received, source)
        return None if source is None else pickle.loads(received.data)

    def _hop(self, sent: np.ndarray, target: int | None, received: np.ndarray, source: int | None) -> None:
        transfers = []
        if source is not None:
            transfers.append(self.backend.recv([torch.from_numpy(received)], source % self.size, 0))
        if target is not None:
            transfers.append(self.backend.send([torch.from_numpy(sent)], target % self.size, 0))
        for transfer in transfers:
            transfer.wait()


class Echo(Links):
    """The links of a job on torch's fake backend, whose other ranks do not exist. They all agree."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.backend, self.peers, self._distances = rank, size, None, [], []

    def all_gather(self, row: np.ndarray) -> np.ndarray:
        return np.tile(row, (self.size, 1))

    def exchange(self, value: object) -> list[Any]:
        return [value] * self.size

    def collect(self, value: object) -> list[Any]:
        return [] if self.rank else [value]

"""A seeded key hash whose 64-bit integer arithmetic gives identical results in NumPy and in SQL."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rulewood.exchange.sql.dialects import join_terms
from rulewood.utils.jit import kernel

HASH_MODULUS = 2**31 - 1
MAX_KEY_LENGTH = 256
_KEY_BATCH_SIZE = 10_000


@dataclass(frozen=True)
class KeyHasher:
    """Hashes a key to the fifth power of a weighted sum of its code points, modulo `HASH_MODULUS`.

    The fifth power is a bijection modulo this prime, so it adds no collisions, and it scatters the sums of
    sequential keys. The weights depend on `seed` and `purpose`.
    """

    seed: int
    purpose: Literal["ties", "control"]

    def hash_keys(self, keys: pl.Series) -> NDArray[np.int64]:
        """Return the hash of each string in `keys`, in [0, `HASH_MODULUS`)."""
        if len(keys) > _KEY_BATCH_SIZE:  # Batching keeps the UTF-32 code points in the CPU cache.
            return np.concatenate(
                [
                    self.hash_keys(keys[start:][:_KEY_BATCH_SIZE])
                    for start in range(0, len(keys), _KEY_BATCH_SIZE)
                ]
            )
        lengths = keys.str.len_chars().to_numpy().astype(np.int64)
        code_points = np.frombuffer(keys.str.join().item().encode("utf-32-le"), np.uint32)
        weights = np.array([self._compute_weight(index) for index in range(lengths.max(initial=0) + 1)])
        total = np.empty(len(keys), np.int64)
        _compute_weighted_sums(code_points, lengths, weights, total)
        total %= HASH_MODULUS
        return (
            total * total % HASH_MODULUS * total % HASH_MODULUS * total % HASH_MODULUS * total % HASH_MODULUS
        )

    def build_weighted_sum_sql(self, code_points: list[str]) -> str:
        """Return SQL for a key's weighted sum, given one SQL expression per character in `code_points`."""
        terms = (f"{code} * {self._compute_weight(index)}" for index, code in enumerate(code_points, start=1))
        return f"{join_terms('+', [str(self._compute_weight(0)), *terms])} % {HASH_MODULUS}"

    @staticmethod
    def build_hash_sql(sum_sql: str) -> str:
        """Return SQL that raises the expression `sum_sql` to the fifth power modulo `HASH_MODULUS`."""
        return sum_sql + f" * {sum_sql} % {HASH_MODULUS}" * 4

    def _compute_weight(self, index: int) -> int:
        """Return the weight of the character at the 1-based `index`. Index 0 gives the constant term."""
        digest = hashlib.sha256(f"{self.purpose} {self.seed} {index}".encode()).digest()
        return int.from_bytes(digest[:8]) % HASH_MODULUS


@kernel
def _compute_weighted_sums(
    code_points: NDArray[np.uint32],
    lengths: NDArray[np.int64],
    weights: NDArray[np.int64],
    sums: NDArray[np.int64],
) -> None:
    """Write the weighted sum of each key's code points to `sums`.

    Args:
        code_points: Shape (sum of lengths,). The keys, concatenated.
        lengths: Shape (keys,). The character count of each key.
        weights: Shape (max length + 1,). The constant term, then one weight per character.
        sums: Shape (keys,). The output.
    """
    start = 0
    for key_index in range(len(lengths)):
        sums[key_index] = weights[0]
        for index in range(lengths[key_index]):
            sums[key_index] += code_points[start + index] * weights[index + 1]
        start += lengths[key_index]

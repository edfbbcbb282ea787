"""The linear map from a predictor's coefficients to its values at some rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from isdm_gis.model.parameters import Array


@dataclass(frozen=True, eq=False)
class Design:
    """matrix[row] @ the `dense_names` parameters + sparse @ the `indexed_names` parameters.

    `matrix` holds each distinct row once, in float32. `by_record` is false where rows are sites.
    """

    dense_names: tuple[str, ...]
    matrix: np.ndarray
    row: np.ndarray
    indexed_names: tuple[str, ...] = ()
    sparse: csr_array | None = None
    by_record: bool = False

    @classmethod
    def from_matrix(cls, names: tuple[str, ...], matrix: np.ndarray) -> Self:
        return cls(names, matrix.astype(np.float32, copy=False), np.arange(len(matrix)))

    def take(self, rows: np.ndarray) -> Self:
        distinct, row = np.unique(self.row[rows], return_inverse=True)
        if 2 * len(distinct) > len(rows):
            distinct, row = self.row[rows], np.arange(len(rows))
        sparse = None if self.sparse is None else self.sparse[rows]
        return replace(self, matrix=self.matrix[distinct], row=row, sparse=sparse)

    def multiply(self, values: Mapping[str, Array]) -> Array:
        """Shape (..., rows), from NumPy or JAX parameters with shapes (..., size)."""
        xp = values[(*self.dense_names, *self.indexed_names)[0]].__array_namespace__()

        def concatenate(names: tuple[str, ...]) -> Array:
            return xp.concatenate([values[name] for name in names], axis=-1)

        result = 0
        if self.dense_names:
            result = concatenate(self.dense_names) @ self.matrix.T
            is_identity = len(self.row) == len(self.matrix) and (np.diff(self.row) == 1).all()
            result = result if is_identity else result[..., self.row]
        if self.sparse is None:
            return result
        levels = concatenate(self.indexed_names)
        if xp is np:
            return result + (self.sparse @ levels.T).T
        # Every row has the same number of entries.
        shape = len(self.row), -1
        entries = levels[..., self.sparse.indices.reshape(shape)]
        return result + (entries * self.sparse.data.reshape(shape)).sum(axis=-1)


def build_sparse(columns: np.ndarray, weights: np.ndarray, column_count: int) -> csr_array:
    """From the columns and weights of each row's entries, both with shape (rows, entries)."""
    starts = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
    entries = weights.ravel(), columns.ravel().astype(np.int32), starts
    return csr_array(entries, shape=(len(columns), column_count))


def build_levels(
    keys: np.ndarray, weights: np.ndarray, get_draws: Callable[[np.ndarray], np.ndarray]
) -> tuple[csr_array, np.ndarray]:
    """Two factors of a (row, draw) product. `get_draws` takes sorted keys, and gives their rows."""
    distinct, columns = np.unique(keys, return_inverse=True)
    return build_sparse(columns, weights, len(distinct)), get_draws(distinct)

"""The log-likelihood and its gradient for many lanes at once, in chunks of standard shapes.

Chains, and the species of a community, are lanes that share each product with a design matrix.
Each chunk is one call of compiled code, which depends on neither the rest of the model nor the
number of records.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from isdm_gis.inference.layout import Layout, pad_length
from isdm_gis.inference.runtime import compile_function, put_on_device
from isdm_gis.model.data import Observations
from isdm_gis.model.design import Design
from isdm_gis.model.joint import Component
from isdm_gis.model.likelihoods.base import Factor

VALUES_PER_CHUNK = 2**17  # records × lanes; a chunk's arrays then stay in the processor's cache
MIN_RECORDS_PER_CHUNK = 1024
MAX_FUSED_COLUMNS = 8  # a thinner product is faster as a sum that fuses with the likelihood
CURVATURE_STEP = 0.05


class Matrix(NamedTuple):
    """(rows, columns) and each site's or record's row, or transposed with `row` None if thin."""

    values: np.ndarray
    row: np.ndarray | None


class Sparse(NamedTuple):
    """The indexed terms of one input, over these `entries` of the flat vector."""

    matrix: csr_array
    entries: np.ndarray


@dataclass(frozen=True, eq=False)
class Chunk:
    """`index` has the dense entries of the flat vector that each input reads, in name order."""

    factor: Factor
    data: Observations
    matrices: Mapping[str, Matrix]
    sparse: Mapping[str, Sparse]
    index: np.ndarray

    def evaluate(
        self,
        values: np.ndarray,
        species_count: int,
        shifted: str | None = None,
        *,
        with_gradient: bool = True,
    ) -> tuple[Any, ...]:
        """From (parameter, lane): the log-likelihood, its gradient at `index`, and rows' scores."""
        offsets = {name: matrix @ values[index] for name, (matrix, index) in self.sparse.items()}
        if shifted:
            offsets[shifted] += CURVATURE_STEP
        dense = values[self.index].reshape(len(self.index), -1, species_count)
        results = _evaluate(self.factor, with_gradient, self.data, self.matrices, dense, offsets)
        return jax.tree.map(np.asarray, results)


@dataclass(frozen=True, eq=False)
class LogLikelihood:
    """`map` runs a function over chunks, perhaps on threads. Results do not depend on that."""

    chunks: tuple[Chunk, ...]
    map: Callable[..., Iterator] = map

    @classmethod
    def from_components(
        cls, components: tuple[Component, ...], layout: Layout, lane_count: int
    ) -> Self:
        on_cpu = jax.default_backend() == "cpu"
        size = max(VALUES_PER_CHUNK // lane_count, MIN_RECORDS_PER_CHUNK) if on_cpu else 2**18
        return cls(tuple(chunk for c in components for chunk in _split_component(c, layout, size)))

    def evaluate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From parameters as (chain, species, parameter): (chain, species), and the gradient."""
        lanes = _move_lanes_last(values)

        def evaluate_chunk(chunk: Chunk) -> tuple[np.ndarray, list]:
            value, dense, scores = chunk.evaluate(lanes, values.shape[1])
            indexed = [(index, matrix.T @ scores[n]) for n, (matrix, index) in chunk.sparse.items()]
            return value, [(chunk.index, dense), *indexed]

        total, gradient = np.zeros(values.shape[:2]), np.zeros_like(lanes)
        for value, terms in self.map(evaluate_chunk, self.chunks):
            total += value
            for index, term in terms:
                gradient[index] += term
        return total, gradient.T.reshape(values.shape)

    def compute_value(self, values: np.ndarray) -> np.ndarray:
        """The first result of `evaluate`, at half the cost."""
        evaluate = partial(
            Chunk.evaluate,
            values=_move_lanes_last(values),
            species_count=values.shape[1],
            with_gradient=False,
        )
        return np.sum([value for (value,) in self.map(evaluate, self.chunks)], axis=0)

    def compute_level_information(
        self, values: np.ndarray, variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal of the indexed terms' information, and its lumped diagonal.

        Both are (species, parameter), averaged over the chains of `values`. Lumping adds what a
        level shares with its neighbours, weighted by how they would respond to a common shift,
        given their prior `variance`. Entries whose variance is 0 are left out.
        """
        lanes, (chain_count, species_count, size) = _move_lanes_last(values), values.shape
        rows = []
        for chunk in filter(lambda chunk: chunk.sparse, self.chunks):
            scores = chunk.evaluate(lanes, species_count)[2]
            for name, sparse in chunk.sparse.items():
                change = scores[name] - chunk.evaluate(lanes, species_count, name)[2][name]
                weights = change.reshape(-1, chain_count, species_count).mean(axis=1)
                rows.append((*sparse, np.nan_to_num(weights) / CURVATURE_STEP))
        diagonal, response, lumped = np.zeros((3, size, species_count))
        for matrix, index, weights in rows:
            diagonal[index] += matrix.power(2).T @ weights
            response[index] += abs(matrix).T @ weights
        response = response.clip(1e-9) * variance[:, None]
        for matrix, index, weights in rows:
            lumped[index] += matrix.T @ (weights * (matrix @ response[index]))
        diagonal = diagonal.clip(0)
        return diagonal.T, np.maximum(lumped / response.clip(1e-30), diagonal).T


def _move_lanes_last(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T, np.float32)


def _split_component(component: Component, layout: Layout, max_records: int) -> Iterator[Chunk]:
    """Chunks of one shape. Padding repeats a site with a weight of 0."""
    data, block = component.data, component.likelihood.block_size
    # Sites that share a row of the design go into one chunk, which then has few distinct rows.
    rows = next(iter(component.designs.values())).row
    costs = np.atleast_2d(component.likelihood.estimate_costs(data)).max(axis=0)
    order = np.lexsort((rows[::block], costs[::block]))
    order = order[:, None] * block + np.arange(block)
    ends = np.bincount(data.record_site, minlength=data.site_count)[order].sum(axis=1).cumsum()
    chunk_count = min(-(-ends[-1] // max_records), len(order))
    cuts = np.searchsorted(ends, np.arange(1, chunk_count) * ends[-1] / chunk_count)
    groups = [sites.ravel() for sites in np.split(order, cuts) if len(sites)]
    selections = [data.find_records(sites) for sites in groups]
    has_visits = data.site is not None
    site_count = block * pad_length(max(map(len, groups)) // block + has_visits)
    record_count = pad_length(max(len(records) for records, _ in selections))
    for sites, (records, site) in zip(groups, selections, strict=True):
        padded = np.pad(sites, (0, site_count - len(sites)), "edge")
        if site is None:
            part = component.take(padded)
        else:
            padding = 0, record_count - len(records)
            site = np.pad(site, padding, constant_values=site_count - 1)
            part = component.take(padded, np.pad(records, padding, "edge"), site)
        part.data.sites["weight"][..., len(sites) :] = 0
        yield _make_chunk(part, layout)


def _make_chunk(component: Component, layout: Layout) -> Chunk:
    names = {name: design.dense_names for name, design in component.designs.items()}
    names |= {name: (parameter,) for name, parameter in component.scalars.items()}
    matrices = {name: _pad_matrix(design) for name, design in component.designs.items()}
    matrices |= {name: Matrix(np.ones((1, 1), np.float32), None) for name in component.scalars}
    sparse = {}
    for name, design in component.designs.items():
        if (matrix := design.sparse) is not None:
            columns, indices = np.unique(matrix.indices, return_inverse=True)
            entries = matrix.data, indices.astype(np.int32), matrix.indptr
            index = layout.get_index(*design.indexed_names)[columns]
            sparse[name] = Sparse(csr_array(entries, (matrix.shape[0], len(columns))), index)
    index = layout.get_index(*(parameter for name in sorted(names) for parameter in names[name]))
    data, matrices = put_on_device((component.data, matrices))
    return Chunk(component.likelihood, data, matrices, sparse, index)


def _pad_matrix(design: Design) -> Matrix:
    matrix, row = design.matrix, design.row.astype(np.int32)
    if matrix.shape[1] <= MAX_FUSED_COLUMNS:
        return Matrix(np.ascontiguousarray(matrix[row].T), None)
    if len(matrix) == len(row):
        return Matrix(matrix, row[:0])
    row_count = max(1 << (len(matrix) - 1).bit_length(), len(row) // 8)
    return Matrix(np.pad(matrix, [(0, row_count - len(matrix)), (0, 0)]), row)


@partial(compile_function, static_count=2)
def _evaluate(
    factor: Factor,
    with_gradient: bool,
    data: Observations,
    matrices: Mapping[str, Matrix],
    dense: jax.Array,
    offsets: Mapping[str, jax.Array],
) -> tuple:
    """Products and gathers are fastest with lanes last, and the likelihood with lanes first."""
    lane_shape, dense = dense.shape[1:], dense.reshape(len(dense), -1)
    barrier, inputs, start = jax.lax.optimization_barrier, {}, 0
    for name, (values, row) in sorted(matrices.items()):
        coefficients = dense[start : (start := start + values.shape[0 if row is None else 1])]
        if row is None:
            result = jnp.zeros((dense.shape[1], values.shape[1]), dense.dtype)
            result = sum(
                (c[:, None] * v for c, v in zip(coefficients, values, strict=True)), result
            )
        else:
            result = barrier(values @ coefficients)
            result = (result[row] if len(row) else result).T
        inputs[name] = (result + offsets[name].T if name in offsets else result).reshape(
            *lane_shape, -1
        )

    weight = data.sites["weight"]
    log_prob, pull_back = jax.vjp(lambda inputs: factor.log_prob(inputs, data), barrier(inputs))
    value = (weight * log_prob).astype(float).sum(axis=-1)
    if not with_gradient:
        return (value,)
    (scores,) = pull_back(jnp.broadcast_to(weight, log_prob.shape).astype(log_prob.dtype))
    scores = barrier({name: score.reshape(dense.shape[1], -1) for name, score in scores.items()})
    gradients = []
    for name, (values, row) in sorted(matrices.items()):
        score = scores[name]
        if row is not None and len(row):
            score = barrier(jax.ops.segment_sum(score.T, row, len(values)).T)
        gradients.append(score @ (values.T if row is None else values))
    return value, jnp.concatenate(gradients, axis=1).T, {name: scores[name].T for name in offsets}

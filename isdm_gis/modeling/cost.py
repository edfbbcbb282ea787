"""Estimates of a fit's time and peak memory, calibrated by benchmarks/cost_estimates.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from isdm_gis.inference.settings import MIN_BULK_ESS

if TYPE_CHECKING:
    from isdm_gis.model.joint import JointModel

TYPICAL_COEFFICIENT_COUNT = 150
START_SECONDS, FIT_SECONDS = 4.0, 1.0
# Gradients of all lanes to the default ESS. The SDs of smooths, and more so of levels, slow mixing.
LINEAR_GRADIENTS, SMOOTH_GRADIENTS, INDEXED_GRADIENTS = 250, 900, 2500
COMMUNITY_GRADIENTS = 1500  # times the square root of the number of species
GRADIENT_SECONDS, SECONDS_PER_SOURCE, SECONDS_PER_LEVEL = 1e-3, 3e-4, 4e-7
SECONDS_PER_RECORD, SECONDS_PER_VALUE, SECONDS_PER_SPARSE_VALUE = 2.5e-7, 2.2e-9, 2e-8
SECONDS_PER_HESSIAN_VALUE = 4e-8
SURROGATE_FRACTION = 0.22  # of the cost of the likelihood, where a surrogate proposes the moves
PROCESS_BYTES, JOB_BYTES = 4.5e8, 1.5e8
BYTES_PER_RECORD, BYTES_PER_VALUE, BYTES_PER_LEVEL, BYTES_PER_HESSIAN_VALUE = 600, 12, 30_000, 200


class FitSize(NamedTuple):
    """`value_count` is of all dense design matrices, and `sparse_count` of the indexed terms'."""

    record_count: int
    value_count: int
    coefficient_count: int = TYPICAL_COEFFICIENT_COUNT
    source_count: int = 1
    level_count: int = 0
    sparse_count: int = 0
    has_hyperparameters: bool = True
    species_count: int = 1  # of its community

    @classmethod
    def from_model(cls, model: JointModel, species_count: int = 1) -> FitSize:
        from isdm_gis.inference.layout import Layout

        layout = Layout.from_model(model)
        designs = [design for part in model.components for design in part.designs.values()]
        return cls(
            sum(len(part.data.record_site) for part in model.components),
            sum(design.matrix.size for design in designs),
            layout.dense_size,
            len(model.components),
            layout.size - layout.dense_size,
            sum(design.sparse.nnz for design in designs if design.sparse is not None),
            bool(layout.hyperparameter_names),
            species_count,
        )


class Cost(NamedTuple):
    seconds: float
    bytes: float

    def __str__(self) -> str:
        minutes = self.seconds / 60
        seconds = round(self.seconds, -1 if self.seconds > 20 else 0)
        time = f"{minutes:.0f} minutes" if minutes >= 2 else f"{seconds:.0f} seconds"
        return f"about {time} on two cores, and {self.bytes / 1e9:.1f} GB of memory"

    @classmethod
    def from_fit_size(cls, size: FitSize, ess: int = MIN_BULK_ESS) -> Cost:
        """A species' share of the time of its community, and the memory of the whole."""
        likelihood_seconds = (
            size.record_count * SECONDS_PER_RECORD
            + size.value_count * SECONDS_PER_VALUE
            + size.sparse_count * SECONDS_PER_SPARSE_VALUE
        )
        gradient_count = SMOOTH_GRADIENTS if size.has_hyperparameters else LINEAR_GRADIENTS
        if size.species_count > 1:
            gradient_count = int(COMMUNITY_GRADIENTS * size.species_count**0.5)
        elif size.level_count:
            gradient_count = INDEXED_GRADIENTS
        elif size.record_count > 30_000:
            likelihood_seconds *= SURROGATE_FRACTION
        gradient_seconds = (
            (GRADIENT_SECONDS + size.source_count * SECONDS_PER_SOURCE) / size.species_count
            + likelihood_seconds
            + size.level_count * SECONDS_PER_LEVEL
            + size.coefficient_count**2 * SECONDS_PER_HESSIAN_VALUE
        )
        # Half of a default run is the search for the mode and the warm-up.
        effort = (1 + ess / MIN_BULK_ESS) / 2
        species_bytes = (
            size.record_count * BYTES_PER_RECORD
            + size.level_count * BYTES_PER_LEVEL
            + size.coefficient_count**2 * BYTES_PER_HESSIAN_VALUE
        )
        return cls(
            FIT_SECONDS + effort * gradient_count * gradient_seconds,
            JOB_BYTES
            + (size.value_count + size.sparse_count) * BYTES_PER_VALUE
            + size.species_count * species_bytes,
        )

    @classmethod
    def from_species_costs(cls, species: Sequence[Cost]) -> Cost:
        """One species at a time, which is how they run where memory is short."""
        return cls(
            START_SECONDS + sum(cost.seconds for cost in species),
            PROCESS_BYTES + max(cost.bytes for cost in species),
        )

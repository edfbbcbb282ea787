"""The [sampling] section."""

from pydantic import Field

from isdm_gis.core.settings import Settings

MIN_BULK_ESS = 400


class SamplingSettings(Settings):
    """The lower bounds are the convergence rule, which a project can tighten but not loosen."""

    ess: int = Field(default=MIN_BULK_ESS, ge=MIN_BULK_ESS, le=50_000)
    chains: int = Field(default=4, ge=4, le=64)
    max_draws: int | None = Field(default=None, ge=16)

    @property
    def draw_limit(self) -> int:
        """The most draws after warm-up, over all chains, before giving up."""
        return self.max_draws or 150 * self.ess

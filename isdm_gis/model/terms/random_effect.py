"""Independent random intercepts and slopes."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.model.formula import YEAR, RandomSpec
from isdm_gis.model.parameters import Hyperparameter, Parameter, make_log_normal
from isdm_gis.model.terms.base import IndexedTerm, Lookup, TermOptions
from isdm_gis.model.variables import Scaled, factorize_levels, format_level

OBSERVER_ID = "observer_id"  # of eBird and the BBS
MAX_LEVELS = 100_000
MIN_SHARED_LOCATIONS = 10
INTERCEPT_SD_PRIOR = make_log_normal(0.5, 1.0)
SLOPE_SD_PRIOR = make_log_normal(0.3, 1.0)
HASH_MULTIPLIER = np.uint64(1_000_003)


class RandomEffect(IndexedTerm):
    """One level for each combination of the `groups` columns. A slope's variable is `by`."""

    is_integrated: ClassVar[bool] = True
    kind: str = "random"
    groups: tuple[str, ...]

    @classmethod
    def from_spec(cls, spec: RandomSpec, table: pd.DataFrame, options: TermOptions) -> Self:
        slope = None
        if power := spec.slope:
            slope = Scaled.fit(
                power.expression, table, standardize=options.standardize, exponent=power.exponent
            )
        term = cls(label=spec.label, groups=spec.groups, by=slope)
        level_count = len(np.unique(term.locate_levels(table).keys))
        if not 1 < level_count <= MAX_LEVELS:
            raise InputError(
                f"'{':'.join(spec.groups)}' has {level_count:,} level(s) among the records, and a "
                f"random effect needs 2 to {MAX_LEVELS:,}. Take it out of the formula, or group "
                "the records otherwise."
            )
        return term

    @property
    def sd_name(self) -> str:
        return f"sd({self.label})"

    @property
    def min_locations(self) -> int:
        if any(name.rstrip("_") == OBSERVER_ID for name in self.groups):
            return np.iinfo(np.int32).max  # the hash of a serial number is easily inverted
        return 0 if self.groups == (YEAR,) else MIN_SHARED_LOCATIONS

    def locate_levels(self, table: pd.DataFrame) -> Lookup:
        """Keys are hashes of the labels. A missing label or column gives one that has no draws."""
        keys = np.zeros(len(table), np.uint64)
        for name in self.groups:
            if name in table:
                codes, labels = factorize_levels(table[name])
                keys += pd.util.hash_array(np.array([*labels, ""], object))[codes]
            keys *= HASH_MULTIPLIER
        return Lookup(keys.view(np.int64)[:, None], self.compute_multiplier(table))

    def get_parameter(self, keys: np.ndarray, options: TermOptions) -> Parameter:
        prior = options.random_effect_prior or (SLOPE_SD_PRIOR if self.by else INTERCEPT_SD_PRIOR)
        hyperparameters = (Hyperparameter(self.sd_name, prior),)
        return Parameter(self.label, keys=keys, hyperparameters=hyperparameters, is_reported=False)


def qualify_sites(source: str | pd.Series, sites: pd.Series) -> pd.Series:
    """Labels of the group `site` in a state formula, where each source has its own levels."""
    return source + "\t" + sites.map(format_level, na_action="ignore").astype("str")

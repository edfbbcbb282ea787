"""The terms of a linear predictor, and their registry."""

from isdm_gis.model.terms.base import TERMS, register_term
from isdm_gis.model.terms.hsgp import HilbertSpaceField
from isdm_gis.model.terms.lattice import LatticeField
from isdm_gis.model.terms.linear import Effort, Linear, Signed
from isdm_gis.model.terms.random_effect import RandomEffect
from isdm_gis.model.terms.spline import ThinPlate
from isdm_gis.model.terms.temporal import Autoregression

__all__ = ["TERMS", "register_term"]

register_term(Linear)
register_term(Signed)
register_term(Effort)
register_term(ThinPlate)
register_term(HilbertSpaceField)
register_term(LatticeField)
register_term(RandomEffect)
register_term(Autoregression)

"""Predictors and joint models from small tables."""

from isdm_gis.model.formula import parse_formula
from isdm_gis.model.joint import JointModel, fit_state_predictors
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ModelSettings
from isdm_gis.model.terms.base import TermOptions


def fit_predictor(text, table, **options):
    return LinearPredictor.fit(parse_formula(text), table, TermOptions(**options))


def build_model(occupancy, sources):
    settings, options = ModelSettings.parse({"occupancy": occupancy}), TermOptions()
    predictors = fit_state_predictors(settings, sources, options)
    return JointModel.build(settings, sources, options, predictors)

"""The tools of the Processing provider."""

from .covariates import Align, DefineCovariate, MakeGrid
from .define_source import DefineSource
from .define_submodel import DefineSubmodel
from .downloads import DefineBbs, DefineEbird, DefineGbif, ImportBbs, ImportEbird, ImportGbif
from .models import Compare, Fit, Metamodel, RunProject, Validate
from .products import Plan, Predict
from .start import LoadExample, SetUp
from .surveys import Summarize, Thin

ALGORITHMS = (
    *(SetUp, LoadExample),
    *(ImportEbird, ImportBbs, ImportGbif, Thin, Summarize, MakeGrid, Align),
    *(DefineSource, DefineEbird, DefineBbs, DefineGbif, DefineCovariate, DefineSubmodel),
    *(Fit, Metamodel, Validate, Compare, RunProject),
    *(Predict, Plan),
)

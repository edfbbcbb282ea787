"""The one builder of models: sources and covariates to a Fit, in memory."""

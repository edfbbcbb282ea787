"""Recipes that put covariates on a grid."""

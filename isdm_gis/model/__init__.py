"""Formulas, smooths, kinds of evidence and the NumPyro model. Arrays only, no files."""

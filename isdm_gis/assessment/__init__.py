"""Held-out splits, scores, checks of a fit, and the comparison of variants."""

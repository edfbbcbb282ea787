"""Mechanistic models, experiments and earlier fits as further evidence."""

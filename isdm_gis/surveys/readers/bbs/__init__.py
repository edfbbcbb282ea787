"""The North American Breeding Bird Survey."""

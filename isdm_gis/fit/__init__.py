"""The public Fit: make, save, load and predict."""

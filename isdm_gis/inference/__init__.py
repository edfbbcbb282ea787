"""Mode finding, preconditioned HMC and convergence diagnostics."""

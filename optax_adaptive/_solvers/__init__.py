"""`minimize` and `estimate_uncertainty`."""

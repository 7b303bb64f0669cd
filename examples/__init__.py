"""Example programs. A regular package, so that no installed one can shadow it."""

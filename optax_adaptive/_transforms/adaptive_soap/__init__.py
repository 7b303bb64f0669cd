"""SOAP with an estimated learning rate, annealed by the adaptive gain."""

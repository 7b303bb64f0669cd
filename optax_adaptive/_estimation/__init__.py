"""Estimators for the settings of the adaptive gain."""

"""Curvature models shared by the transformations and solvers."""

"""Measurements of curvature: parameter scales, convergence tests and Hessians."""

"""Losses, data and starting points. Everything loads offline."""

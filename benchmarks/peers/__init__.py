"""The methods that this package is compared with."""

"""elastix's adaptive gain."""

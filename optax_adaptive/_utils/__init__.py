"""Tree, validation and batching helpers shared by all algorithms."""

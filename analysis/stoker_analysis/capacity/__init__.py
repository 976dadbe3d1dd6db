"""Predicts how many GPUs a storage will feed, and at what cost."""

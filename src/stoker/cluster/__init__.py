"""Describes the allocation and its nodes, and starts processes on them."""

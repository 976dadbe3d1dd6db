"""Judges the latest runs under a folder against their own history."""

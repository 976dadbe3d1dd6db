"""Observes a command that is not ours."""

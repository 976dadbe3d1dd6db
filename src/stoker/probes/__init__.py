"""The probes take raw measurements, with no model."""

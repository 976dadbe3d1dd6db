"""A measurement, from its checked request to its record. Begin reading at sequence.py."""

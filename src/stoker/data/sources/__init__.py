"""Where files are read from: one module for each kind of place."""

"""Fitting scenes to posed photos."""

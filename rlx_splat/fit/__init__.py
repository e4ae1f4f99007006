"""Fitting scenes to posed photos. `api.fit_scene` is the way in."""

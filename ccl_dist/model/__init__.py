"""A model is a list of stages, which are stored, served and exported."""

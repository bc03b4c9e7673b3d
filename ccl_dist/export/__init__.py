"""Writing, loading and applying a finished model."""

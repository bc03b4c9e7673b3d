"""Settings, errors, atomic storage, the run folder and migrations."""

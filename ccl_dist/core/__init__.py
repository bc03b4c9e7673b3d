"""What all other packages build on: settings, errors, files, run folders and migrations. It loads no torch."""

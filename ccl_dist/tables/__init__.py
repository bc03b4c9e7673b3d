"""Read a table, screen its rows, and encode its columns."""

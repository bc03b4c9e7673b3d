"""One long table of results, and the pages, tables and plots that are built from it."""

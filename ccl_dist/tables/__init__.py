"""Rows on their way in: read, checked, split and encoded."""

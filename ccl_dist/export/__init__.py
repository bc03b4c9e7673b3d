"""Handing a finished model over."""

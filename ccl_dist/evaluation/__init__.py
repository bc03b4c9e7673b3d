"""Probes, metrics and intervals. They import no torch."""

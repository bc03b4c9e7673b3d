"""Probes, metrics and intervals. They see arrays only, and import no torch."""

"""Accuracy, gaps and leakage with their intervals; probes, attackers and the audit."""

"""Classifiers within fairness constraints: one solver, its certificate, and `FairClassifier`."""

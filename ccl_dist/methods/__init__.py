"""The terms that methods are made of, and the objective that sums them."""

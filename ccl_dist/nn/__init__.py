"""Networks, losses and collectives."""

"""A model is a list of stages. To add one, write its class, and name it in `stored.STAGES`."""

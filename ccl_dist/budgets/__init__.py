"""Classifiers that keep to limits on their gaps. Nothing here imports torch.

limits         the limits as comparisons of rates, and their confidence bounds
posteriors     estimates of each row's label and group, from models that never saw the row
rule           the most accurate decisions from those estimates that pass the bounds
certificate    what was shown, and on which rows
certified      all four together: `fit_within`
storing        such a head as arrays
leaning        the inputs from which it guesses the group
frontier       the head for eval.max_dp and eval.max_eo when no confidence is asked for
"""

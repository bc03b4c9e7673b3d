"""The figures of a run, for anyone's predictions or embeddings. Nothing here imports torch.

api           `audit()`, and the same for a table's columns
classes       labels and predictions, however they are spelt, as codes of the same classes
predictions   the figures of predictions: by intersection, by attribute, and against each other
embeddings    a probe and attackers on embeddings
result        what is printed, and `--require`
"""

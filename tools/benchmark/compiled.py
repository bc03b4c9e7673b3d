"""The paper's setting with train.compile=true, beside the bare encoder, which is compiled too."""

from tools.benchmark import paper
from tools.benchmark.timing import Bench, Table


def run(bench: Bench) -> Table:
    return paper.run(bench, compiled=True)

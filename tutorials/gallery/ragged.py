"""Operators on rows of different lengths: the edges of a graph's nodes, or the words of sentences.

The rows lie end to end, and row `i` has the entries from `Starts[i]` up to `Starts[i + 1]`. A reduce axis may have
such limits, if it is declared inside the rule, where `i` is known. A row may be empty.
"""

from tex import te


def entries(Starts, i):
    return te.reduce_axis((Starts[i], Starts[i + 1]), "e")


def sparse_times_dense(Values, Columns, Starts, X):
    """Multiply a matrix in compressed sparse rows by a dense one. A layer of a graph network does this."""

    def element(i, c):
        e = entries(Starts, i)
        return te.sum(Values[e] * X[Columns[e], c], axis=e)

    return te.compute((Starts.shape[0] - 1, X.shape[1]), element, "Product")


def embedding_bag(Table, Words, Starts):
    """Sum the table's rows for the words in each bag, as a recommender does with a user's history."""

    def element(i, c):
        e = entries(Starts, i)
        return te.sum(Table[Words[e], c], axis=e)

    return te.compute((Starts.shape[0] - 1, Table.shape[1]), element, "Bags")


def segment_softmax(X, Rows, Starts):
    """Take a softmax within each row, for each head, as graph attention does. `Rows` has the row of each entry."""

    def top(i, h):
        e = entries(Starts, i)
        return te.max(X[e, h], axis=e)

    def total(i, h):
        e = entries(Starts, i)
        return te.sum(te.exp(X[e, h] - Top[i, h]), axis=e)

    Top = te.compute((Starts.shape[0] - 1, X.shape[1]), top, "Top")
    Total = te.compute(Top.shape, total, "Total")
    return te.compute(X.shape, lambda e, h: te.exp(X[e, h] - Top[Rows[e], h]) / Total[Rows[e], h], "Softmax")

"""A language model's last layer together with its loss.

The layer gives each token a logit for every word of the vocabulary, which makes the largest tensor of the whole model.
The loss reduces each row to one number. Declared together, they need only a tile of the logits at a time.

`X` is [tokens, depth], `W` is [words, depth], and `Labels` has the right word for each token.
"""

from tex import te


def linear_cross_entropy(X, W, Labels):
    (tokens, depth), (words, _) = X.shape, W.shape
    d, k = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, words), "k")

    def logit(i, j):
        return te.sum(X[i, d].astype("float32") * W[j, d].astype("float32"), axis=d)

    Logits = te.compute((tokens, words), logit, "Logits")
    Top = te.compute((tokens,), lambda i: te.max(Logits[i, k], axis=k), "Top")
    Total = te.compute((tokens,), lambda i: te.sum(te.exp(Logits[i, k] - Top[i]), axis=k), "Total")
    return te.compute((tokens,), lambda i: Top[i] + te.log(Total[i]) - Logits[i, Labels[i]], "Loss")

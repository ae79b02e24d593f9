"""Tables of the kinds that people really have. Each maker returns rows and their true labels."""

import numpy as np
from helpers import load


def _two_clusters(rng, n_columns=2, gap=4.5):
    labels = np.arange(400) % 2
    return rng.normal(size=(400, n_columns)) + gap * labels[:, None], labels


def _beside_clusters(column):
    def make(rng):
        x, labels = _two_clusters(rng)
        return np.column_stack([x, column(rng, len(x))]), labels

    return make


def _in_one_column(*parts):
    def make(rng):
        values = [np.ravel(part(rng)) for part in parts]
        labels = np.repeat(np.arange(len(parts)), list(map(len, values)))
        return np.concatenate(values)[:, None], labels

    return make


def _few_rows(n_each, n_columns, spread):
    def make(rng):
        labels = np.arange(3 * n_each) % 3
        return rng.normal(spread * rng.normal(size=(3, n_columns))[labels]), labels

    return make


def _flag_with_imputed_cells(rng, n):
    flag = 1.0 * (rng.random(n) < 0.15)
    flag[:3] = flag.mean()
    return flag


def _rating_with_unrounded_cells(rng, n):
    exact = rng.normal(4, 0.9, n)
    return np.where(np.arange(n) < 20, exact, exact.round())


def _change_in_weight(dtype):
    def column(rng, n):
        before = rng.normal(80, 12, n).round(1)
        return (before + rng.normal(0, 0.12, n)).round(1).astype(dtype) - before.astype(dtype)

    return column


def _saturated(rng):
    labels = np.arange(400) % 3
    colours = np.array([[-20, 60, 40], [140, 120, 80], [190, 220, 290]])
    return rng.normal(colours[labels], 11).clip(0, 255).round(), labels


def _grey(rng):
    labels = np.arange(400) % 3
    return np.repeat(rng.normal(60 + 70 * labels, 9).round()[:, None], 3, axis=1), labels


def _shares(rng):
    labels = np.arange(400) % 2
    return np.array([rng.dirichlet([[24, 4, 5], [5, 22, 6]][k]) for k in labels]), labels


def _digits(rng):
    from sklearn.datasets import load_digits

    x, digits = load_digits(return_X_y=True)
    return x[np.isin(digits, [0, 7])], digits[np.isin(digits, [0, 7])]


def _wine(rng):
    table = load("wine27.csv")
    return table[:, 1:], table[:, 0]


def _normal(mean, sd, n):
    return lambda rng: rng.normal(mean, sd, n)


def _equal(value, n):
    return lambda rng: np.full(n, float(value))


# Most have 400 rows and one or three columns, so that they share compiled programs.
NARROW = {
    "zeros beside a bell": _in_one_column(_equal(0, 220), _normal(80, 15, 180)),
    "two values": _in_one_column(_equal(-2, 250), _equal(5, 150)),
    "zeros in amounts": _in_one_column(_equal(0, 100), lambda rng: rng.gamma(5, 30, 300)),
    "zeros and a close pair": _in_one_column(
        _equal(0, 200), _normal(200, 1, 100), _normal(209, 1, 100)
    ),
    "a floor, a ceiling and a bell": _in_one_column(
        _equal(0, 130), _normal(40, 6, 150), _equal(100, 120)
    ),
    "an outlier": _in_one_column(_normal(0, 1, 200), _normal(7, 1, 199), _equal(-3e5, 1)),
    "a sentinel": _in_one_column(_normal(0, 1, 200), _normal(7, 1, 198), _equal(9.97e36, 2)),
    "a rare flag": _beside_clusters(lambda rng, n: rng.random(n) < 0.02),
    "a common flag": _beside_clusters(lambda rng, n: rng.random(n) < 0.5),
    "a flag with imputed cells": _beside_clusters(_flag_with_imputed_cells),
    "a rating with unrounded cells": _beside_clusters(_rating_with_unrounded_cells),
    "a difference": _beside_clusters(_change_in_weight(np.float64)),
    "clipped below": _beside_clusters(lambda rng, n: rng.normal(size=n).clip(-0.5)),
    "clipped at both ends": _beside_clusters(lambda rng, n: rng.normal(size=n).clip(-0.8, 0.8)),
    "a constant": _beside_clusters(lambda rng, n: np.full(n, 2020)),
    "saturated pixels": _saturated,
    "grey as three channels": _grey,
    "shares of a whole": _shares,
}
WIDE = {
    "one-hot columns": _beside_clusters(lambda rng, n: np.eye(4)[rng.integers(4, size=n)]),
    "75 rows of 12": _few_rows(25, 12, 2.5),
    "45 rows of 80": _few_rows(15, 80, 2),
    "digits": _digits,
    "wine": _wine,
}

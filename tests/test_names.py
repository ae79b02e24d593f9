"""Columns are matched by name wherever both sides have names."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxgmm as gm
from jaxgmm.data.reading import in_column_order, read_table

MEANS, COVARIANCE = np.array([[0.0, 10.0], [1.0, 20.0]]), np.array([[1.0, 0.5], [0.5, 4.0]])


def named(*columns):
    return gm.Mixture([0.5, 0.5], MEANS, COVARIANCE, columns=columns or None)


def reloaded(model, path):
    model.save(path / "model.npz")
    return gm.load(path / "model.npz")


def test_names_that_look_like_stand_ins_are_names(tmp_path):
    for model in (named("x1", "x2"), reloaded(named("x1", "x2"), tmp_path)):
        with pytest.raises(ValueError, match="'x1'"):
            model.log_density(pd.DataFrame(MEANS, columns=["x2", "y"]))


def test_a_series_is_matched_by_its_name():
    model = named("a", 2020).marginal("a")
    for name in ("b", 2020):
        with pytest.raises(ValueError, match=f"'{name}'.*'a'"):
            model.read_rows(pd.Series([1.0], name=name))
    for name in ("a", None):
        assert model.read_rows(pd.Series([1.0], name=name)) == 1
    assert read_table(pd.Series([1.0], name=2020)).names == ("2020",)


def test_rows_of_a_frame_are_matched_by_their_index():
    row = pd.DataFrame(MEANS, columns=["b", "a"]).iloc[1]
    np.testing.assert_array_equal(named("a", "b").read_rows([row]), [[20, 1]])
    with pytest.raises(ValueError, match=r"as \[row\]"):
        named("a", "b").read_rows(row)


def test_parts_of_an_unnamed_model_match_by_position(tmp_path):
    swapped, rest = named().marginal([1, 0]), named().conditional({0: 1})
    for copy in (
        lambda m: m,
        lambda m: reloaded(m, tmp_path),
        lambda m: pickle.loads(pickle.dumps(m)),
    ):
        assert copy(swapped).columns is None and copy(swapped).column_labels == ("x1", "x0")
        for labels in (["a", "b"], ["x0", "x1"]):
            rows = copy(swapped).read_rows(pd.DataFrame(MEANS, columns=labels))
            np.testing.assert_array_equal(rows, MEANS)
        assert copy(rest).marginal("x1").read_rows(pd.Series([1.0], name="a")) == 1


def test_stand_ins_are_recognised_in_early_files(tmp_path):
    named().marginal(1).save(path := tmp_path / "model.npz")
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].item())
    del header["named"]
    np.savez(path, **arrays | {"header": json.dumps(header)})
    assert gm.load(path).columns is None


def test_an_integer_must_not_mean_two_columns():
    model = named(1, 2)
    for call in (lambda: model.marginal(1), lambda: model.conditional({np.int64(1): 0})):
        with pytest.raises(ValueError, match="ambiguous"):
            call()
    assert [model.marginal(c).columns for c in (0, "1", 2, -1)] == [("1",)] * 2 + [("2",)] * 2
    assert named(2020, 2021).conditional({2020: 0}).columns == ("2021",)
    assert named("a", 1).marginal(1).columns == ("1",)
    with pytest.raises(ValueError, match="no column 2019"):
        named(2020, 2021).marginal(2019)
    assert gm.plot.pairs(model, fig=Figure()).axes[-1].get_xlabel() == "2"


def test_labelled_values_are_put_in_column_order():
    names, backwards = ("a", "7"), [7, "a"]
    square = pd.DataFrame(COVARIANCE[::-1, ::-1], index=backwards, columns=backwards)
    for value, expected in [
        (pd.Series([2, 1], index=backwards), [1, 2]),
        (pd.DataFrame(MEANS[:, ::-1], columns=backwards), MEANS),
        (square, COVARIANCE),
        ([square, square.iloc[::-1]], [COVARIANCE] * 2),
    ]:
        np.testing.assert_array_equal(in_column_order(value, names, "it"), expected)
        assert in_column_order(value, None, "it") is value
    for value in (None, 3.0, [1, 2], MEANS, pd.Series([1, 2]), pd.DataFrame(MEANS)):
        assert in_column_order(value, names, "it") is value
    for labels, blamed in [(["a", "b"], "7"), (["a", 7, "c"], "c"), (["a", 7, "a"], "a")]:
        with pytest.raises(ValueError, match=f"^mean [a-z ]*.?'{blamed}'"):
            in_column_order(pd.Series(1, index=labels), names, "mean")


def test_a_mixture_matches_labelled_parameters():
    means = pd.DataFrame(MEANS, columns=["a", "b"])
    backwards = pd.DataFrame(COVARIANCE, index=["a", "b"], columns=["a", "b"]).iloc[::-1, ::-1]
    for model in (
        gm.Mixture([0.5, 0.5], means[["b", "a"]], backwards, columns=["a", "b"]),
        gm.Mixture([0.5, 0.5], means, [backwards] * 2),
    ):
        assert model.columns == ("a", "b")
        np.testing.assert_array_equal(model.means, MEANS)
        np.testing.assert_array_equal(model.covariances, [COVARIANCE] * 2)
    with pytest.raises(ValueError, match="'c'"):
        gm.Mixture([0.5, 0.5], means, COVARIANCE, columns=["a", "c"])
    with pytest.raises(ValueError, match="more than one column named 'a'"):
        named("a", "a")
    assert (
        gm.Mixture([0.5, 0.5], pd.Series({"low": 0, "high": 1}), 1, columns=["a"]).n_features == 1
    )

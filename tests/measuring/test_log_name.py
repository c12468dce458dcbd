"""`eb.log` is a function, and `elasticboard.log` a package."""

import pickle
from unittest import mock

import cloudpickle

import elasticboard as eb
import elasticboard.log as package
from elasticboard import log


def test_a_function_of_a_notebook_that_uses_it_can_be_pickled():
    cell = {"__name__": "__main__", "eb": eb, "log": log}
    exec("def train(): eb.log(loss=1.0); return eb, log", cell)
    assert pickle.loads(cloudpickle.dumps(cell["train"]))() == (eb, log)


def test_the_package_is_within_reach_under_the_same_name():
    assert (package.__name__, "open_log" in package.__all__) == ("elasticboard.log", True)
    assert "open_log" in dir(package)
    original = package.open_log
    with mock.patch.object(package, "open_log"):
        assert package.open_log is not original
    assert package.open_log is original

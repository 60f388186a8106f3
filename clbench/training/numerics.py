"""The version of the framework's numerics, which is part of every run id."""

#: Increment it with any change that alters a run's losses or scores. tests/training/test_numerics.py enforces that.
NUMERICS = 2

"""Cases that add little to their neighbours, and so are left to `--every-case`."""

import pytest

# pytest evaluates this among the test file's globals, so that file must not have a `config`.
wide_test = pytest.mark.skipif("not config.option.every_case", reason="left to --every-case")


def wide(*values):
    """A case, or one value of an axis."""
    return pytest.param(*values, marks=wide_test)

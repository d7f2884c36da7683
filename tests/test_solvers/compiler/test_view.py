"""Where a tensor's elements lie."""

import numpy as np

from solvers.compiler.view import View


def test_numpy_integers_in_one_shape_do_not_reach_views_of_an_equal_one():
    def sizes(length):
        view = View.row_major(None, (length, 6)).broadcast((length, length, 6)).packed(None)
        return view.reshaped((length, 2 * length, 3)).shape

    assert sizes(np.int64(7919)) == (7919, 15838, 3)
    assert set(map(type, sizes(7919))) == {int}

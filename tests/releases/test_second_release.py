"""A run that release 0.2.0 began ends as it would have there."""

import shutil

import numpy as np
import pytest
from second_release import FOLDER, SOLVERS, script


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOLVERS)
def test_its_script_run_again_resumes_its_checkpoint(name, tmp_path, capsys):
    found = script(name, shutil.copy(FOLDER / f"{name}.h5", tmp_path))
    np.testing.assert_allclose(found, np.load(FOLDER / "endings.npz")[name], rtol=1e-6, atol=1e-9)
    assert "at step 3," in capsys.readouterr().err

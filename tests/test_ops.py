"""Every tensor op on every device against NumPy."""

import pytest

from rlx_splat.op_parity import OP_CASES, run_op_parity


@pytest.mark.parametrize("name", OP_CASES)
def test_matrix(device, name):
    (result,) = run_op_parity(device, [name])
    assert result.status == "pass", result.message

import pytest
import torch
from helpers import check_calls, check_drop_in, check_export, op_types, randn

BROADCASTS = {
    "...ij,...j->...i": [(2, 3, 4, 5), (5,)],
    "...ij,...jk->...ik": [(1, 4, 5), (2, 3, 5, 6)],
    "Zb..., ...a": [(2, 3, 4), (5, 4, 2)],
    "...ij,...jk->ik": [(2, 4, 5), (2, 5, 6)],
    "i...,...j,k->k...ji": [(2, 3), (4, 3, 5), (2,)],
    "bij,bjk->bik": [(1, 4, 5), (2, 5, 6)],
    "ij,ij->ij": [(1, 5), (4, 1)],
    "ii,i->": [(1, 1), (3,)],
}


@pytest.mark.parametrize("equation", BROADCASTS)
def test_an_einsum_broadcasts_as_in_eager(equation):
    operands = [randn(*shape, dtype=torch.float32, scale=3) for shape in BROADCASTS[equation]]
    check_export(lambda *xs: torch.einsum(equation, *xs), *operands)
    check_export(lambda *xs: torch.einsum(equation, *xs), *(x.int() for x in operands))


def test_one_matrix_for_any_batch_of_points():
    def rotate(matrix, points):
        return torch.einsum("...ij,...j->...i", matrix, points)

    calls = [(randn(3, 3), randn(n, 2, 3)) for n in (4, 1, 9)]
    check_calls(rotate, *calls)
    check_drop_in(rotate, *calls[0])


def test_an_einsum_that_onnx_takes_is_left_as_it_is():
    program = check_export(
        lambda a, b: torch.einsum("...ij,...jk->...ik", a, b), randn(1, 4, 5), randn(2, 5, 6)
    )
    assert op_types(program) == ["Einsum"]

"""`Session`, `substitute` and `record_samples` never answer for another call or function."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import CPU, OLDEST_TORCH, module_of, parse_graph, relative_error
from torch import nn

import torch_dtype_passes as tdp

NEGATION = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


def stock(model, *args, **options):
    return torch.onnx.export(model, args, verbose=False, **options).model_proto


def runner_with_one_buffer():
    buffer = torch.empty(4)

    def run(path, feeds):
        buffer.copy_(torch.from_numpy(feeds["x"]))
        return [buffer.neg_()]

    return run


@pytest.mark.parametrize("runner", [None, CPU, runner_with_one_buffer()])
def test_each_thread_gets_its_own_answer(runner):
    inputs = np.arange(1600, dtype="f").reshape(400, 4)
    with (
        tdp.Session(parse_graph(NEGATION), runner=runner) as session,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))
    assert np.array_equal(answers, -inputs)


def test_a_closed_runner_does_not_start_again():
    (session := tdp.Session(parse_graph(NEGATION), runner=CPU)).close()
    with pytest.raises(ValueError, match="is closed"):
        session(torch.ones(1))


@pytest.mark.parametrize("runner", [None, CPU])
def test_a_session_takes_a_feed_for_a_weight(runner):
    model = parse_graph(
        "g (float[2] w, float[2] x) => (float[2] y) { y = Sub(x, w) }", w=np.ones(2, "f")
    )
    x = np.float32([5, 7])
    with tdp.Session(model, runner=runner) as session:
        assert [value.name for value in session.get_overridable_initializers()] == ["w"]
        feeds = {"x": x}, {"x": x, "w": np.float32([2, 3])}, {"x": x}
        assert [session.run(None, f)[0].tolist() for f in feeds] == [[4, 6], [3, 4], [4, 6]]


def affine(self, x, add=None, mul=None):
    return x * (1 if mul is None else mul) + (0 if add is None else add)


def test_an_argument_never_goes_to_the_input_of_another():
    model, (a, b) = module_of(affine), torch.randn(2, 2, 8)
    with tdp.substitute(model, stock(model, a, kwargs={"add": b})):
        torch.testing.assert_close(model(a, add=b), a + b)
        with pytest.raises(ValueError, match=r"takes \['x', 'add'\]"):
            model(a, mul=b)


def test_inputs_with_other_names_take_the_arguments_that_are_left():
    model, (a, b, c) = module_of(affine), torch.randn(3, 2, 8)
    swapped = module_of(lambda self, mul, first, second: first * mul + second)
    with tdp.substitute(model, stock(swapped, c, a, b)):
        torch.testing.assert_close(model(a, b, c), a * c + b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("factor", [4.0, 2.2])
def test_a_file_that_holds_another_number_is_refused(dtype, factor):
    model, x = module_of(lambda self, x, t: x * t), torch.ones(2, 8)
    with tdp.substitute(model, stock(model, x.to(dtype), 2.0)):
        with pytest.raises(ValueError, match="computes something else"):
            model(x, factor)
        assert torch.equal(model(x, 2.0), x * 2)


@pytest.mark.parametrize("width", [8, 4])
def test_a_file_of_other_weights_is_refused(width):
    model, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    file = tdp.export(nn.Linear(8, width).eval(), (x,))
    with tdp.substitute(model, file), pytest.raises(ValueError, match="computes something else"):
        model(x)


def test_a_file_that_overflows_or_draws_is_still_the_same_function():
    model, x = module_of(lambda self, x: (x * x).sqrt()), torch.full((2,), 400.0)
    with tdp.substitute(model, tdp.export(model, (x.half(),))):
        assert model(x).isinf().all()
    model = module_of(lambda self, x: torch.randn_like(x))
    with tdp.substitute(model, tdp.export(model, (x,))):
        assert model(x).shape == (2,)


def test_nothing_of_the_first_call_comes_back():
    def forward(self, x):
        return self.a(x), torch.distributions.Normal(self.a(x), 1.0), x.sum().item()

    model, x = module_of(forward, a=nn.Linear(8, 8)), torch.randn(2, 8)
    with tdp.substitute(model, stock(model.a, x)):
        model(torch.zeros(2, 8))
        assert model(x)[1:] == (None, None)


def test_a_constant_of_the_export_comes_back():
    model, x = module_of(lambda self, x: (x + 1, 3)), torch.ones(2)
    with tdp.substitute(model, tdp.export(model, (x,))):
        assert model(x)[1] == 3


def test_an_array_that_the_file_holds_fixed_is_compared_whole():
    model, x = module_of(lambda self, x, table: x + table[1000]), torch.ones(2)
    table = np.zeros(2000, "f")
    with tdp.substitute(model, stock(nn.ReLU().eval(), x)):
        model(x, table)
        table[1000] = 5
        with pytest.raises(ValueError, match="holds table fixed"):
            model(x, table)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("is_recording", [True, False])
def test_a_copy_made_inside_a_block_is_independent(duplicate, is_recording):
    model, x = nn.Linear(8, 8, bias=False).eval(), torch.ones(1, 8)
    file = tdp.export(model, (x,))
    with tdp.record_samples(model) if is_recording else tdp.substitute(model, file) as given:
        twin = duplicate(model)
        twin.weight.data.zero_()
        assert not twin(x).any() and model(x).any()
    assert not twin(x).any() and (not is_recording or len(given) == 1)


def test_recorded_arrays_are_copies():
    model, array = nn.Identity(), np.zeros(2)
    with tdp.record_samples(model) as samples:
        model(array)
        array += 1
    assert samples[0].args[0].tolist() == [0, 0]


@pytest.mark.parametrize("name", [None, "forward"])
def test_lowering_and_verifying_inside_a_recording(name):
    model = nn.Linear(8, 8).eval()
    with tdp.record_samples(model) as samples:
        given = getattr(model, name) if name else model
        model(torch.ones(2, 8)), model(torch.ones(3, 8))
        file = tdp.export(tdp.lower_precision(given, torch.float16, samples))
        assert tdp.verify(given, file, samples=samples).ok
        # The strict capture of torch 2.9 takes only a plain function for `forward`.
        for strict in (False,) if OLDEST_TORCH else (False, True):
            torch.export.export(model, samples[0].args, strict=strict)
    assert [args[0].shape[0] for args, _ in samples] == [2, 3]


def test_inside_a_substitution_the_library_sees_the_module_itself():
    model, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    want, half = model(x), tdp.export(tdp.lower_precision(model, torch.float16, [x]))
    with tdp.substitute(model, half):
        assert relative_error(tdp.export(model, (x,))(x)[0], want) < 1e-6
        assert tdp.verify(model, half, x).outputs[0].error > 1e-5

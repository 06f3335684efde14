"""``nn.RNN`` as ONNX's RNN op, for a dynamic length. Stock unrolls it at the example's."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxscript import opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from torch.export import ExportedProgram

from ...compat.fake_kernels import PLAIN_RNNS
from ...fx.nodes import all_nodes, has_a_dynamic_length

op: Any = opset18


def recurrent_translations(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """Returns the RNN translations if a length is dynamic.

    At a static length the unrolled steps stay, since they run in any dtype on any backend.
    """
    layers = (node for node in all_nodes(program.graph_module) if node.target in PLAIN_RNNS)
    if not any(map(has_a_dynamic_length, layers)):
        return {}
    return dict(zip(PLAIN_RNNS, map(_translation, ("Tanh", "Relu")), strict=True))


def _translation(activation: str) -> Callable[..., Any]:
    def rnn(
        x: Any,
        hx: Any,
        params: Sequence[TFloat],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        x, states = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, []
        directions, each = 1 + bidirectional, 4 if has_biases else 2
        for layer in range(layers):
            own = params[layer * directions * each : (layer + 1) * directions * each]
            of_input, of_state, *biases = (_stacked(own[i::each]) for i in range(each))
            x = op.Dropout(x, dropout, True)[0] if layer and train and dropout else x
            steps, state = op.RNN(
                x,
                of_input,
                of_state,
                op.Concat(*biases, axis=1) if biases else None,
                None,
                op.Slice(hx, [layer * directions], [(layer + 1) * directions], [0]),
                activations=[activation] * directions,
                direction="bidirectional" if bidirectional else "forward",
                hidden_size=hx.shape[2],
            )
            x = op.Reshape(op.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, directions * hx.shape[2]])
            states.append(state)
        return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*states, axis=0)

    return rnn


def _stacked(weights: Sequence[Any]) -> Any:
    return op.Concat(*(op.Unsqueeze(weight, [0]) for weight in weights), axis=0)

"""python -m benchmarks.experts: mixtures of experts at their defaults, and what routing saves."""

import functools
import itertools

import onnxruntime
import torch
import transformers

import torch_dtype_passes as tdp

from .measures import median_seconds, quiet, show

KINDS = "mixtral", "qwen3_moe", "gpt_oss"
LENGTH = ({1: torch.export.Dim.AUTO},)


def small(kind, dtype=torch.float32, experts=8, width=32, layers=2):
    torch.manual_seed(0)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), width)
    sizes["num_experts" if kind == "qwen3_moe" else "num_local_experts"] = experts
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=64,
        num_hidden_layers=layers,
        num_experts_per_tok=2,
        use_cache=False,
        **sizes,
        **heads,
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()


def texts(*lengths):
    return [(torch.randint(64, (1, length)),) for length in lengths]


def export_and_lower(kind, dtype):
    model, samples = small(kind, dtype), texts(6, 1, 23)
    program = tdp.export(model, samples[0], dynamic_shapes=LENGTH, target="onnxruntime-cpu")
    half = torch.bfloat16 if dtype == torch.float16 else torch.float16
    lowered = tdp.lower_precision(model, half, samples, 2e-2, progress=False)
    found = tdp.explain(lowered).lowering
    verdicts = (tdp.verify(model, p, samples=samples).ok for p in (program, tdp.export(lowered)))
    return (
        kind,
        str(dtype),
        str(next(verdicts)),
        str(half),
        found.error,
        f"{found.matmul_share:.0%}",
        *map(str, verdicts),
    )


class EveryExpert(torch.nn.Module):
    """What users write by hand: all tokens through all experts, weighted by zero if unchosen."""

    def __init__(self, block):
        super().__init__()
        self.gate, self.experts = block.gate, block.experts

    def forward(self, x):
        tokens, experts = x[0], self.experts
        _, weights, chosen = self.gate(tokens)
        shares = tokens.new_zeros(len(tokens), experts.num_experts).scatter(1, chosen, weights)
        gate, up = (tokens @ experts.gate_up_proj.mT).chunk(2, -1)
        results = (experts.act_fn(gate) * up) @ experts.down_proj.mT
        return (results * shares.T.unsqueeze(-1)).sum(0, keepdim=True)


def routing_speed(width):
    block, x = (
        small("mixtral", experts=64, width=width, layers=1).model.layers[0].mlp,
        torch.randn(1, 512, width),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runs = []
    for module in (block, EveryExpert(block).eval()):
        proto = tdp.export(module, (x,), input_names=["x"]).model_proto
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        runs.append(functools.partial(session.run, None, {"x": x.numpy()}))
        torch.testing.assert_close(torch.from_numpy(runs[-1]()[0]), block(x))
    routed, every = median_seconds(runs, 9)
    return width, f"{routed * 1e3:.1f}", f"{every * 1e3:.1f}", every / routed


@torch.no_grad()
def main():
    quiet()
    columns = "model", "dtype", "verified", "lowered to", "error", "matmul in half", "verified"
    dtypes = torch.float32, torch.float16, torch.bfloat16
    show(columns, list(itertools.starmap(export_and_lower, itertools.product(KINDS, dtypes))))
    columns = "width", "routed, ms", "every expert, ms", "times as fast"
    show(columns, [routing_speed(width) for width in (64, 256, 512)])


if __name__ == "__main__":
    main()

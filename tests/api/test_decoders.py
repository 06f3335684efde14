"""Decoders as transformers' `generate` really calls them, and as their consumers load them."""

import functools

import pytest
import torch
import transformers
from helpers import module_of, on_onnxruntime
from torch import nn

import torch_dtype_passes as tdp

SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50, "num_hidden_layers": 1}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
ONE, PADDED = [[5, 9, 7, 3]], [[5, 9, 7], [0, 4, 8]]
THREE = [[5, 9, 7, 3], [0, 4, 8, 3], [0, 0, 8, 3]]


def decoder(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data *= 4  # No two tokens are nearly tied.
    return model


def write(model, prompts, tokens=3, **options):
    ids = torch.tensor(prompts)
    options |= {"max_new_tokens": tokens, "do_sample": False}
    return model.generate(ids, attention_mask=(ids > 0).long(), **options).tolist()


def file_of(model, *prompts, tokens=3, **options):
    with tdp.record_samples(model) as calls:
        for each in prompts:
            write(model, each, tokens)
    return tdp.export(tdp.lower_precision(model, torch.float16, calls, **options)), calls


def assert_writes_the_same(model, program, prompts, tokens=3):
    want = write(model, prompts, tokens)
    with tdp.substitute(model, program):
        assert write(model, prompts, tokens) == want


def dtypes_of(program):
    graph = program.model.graph
    return {value.name: value.dtype.name for value in (*graph.inputs, *graph.outputs)}


def test_one_prompt_and_a_batch_make_one_file_with_the_consumers_names():
    model = decoder("llama")
    program, calls = file_of(model, ONE, PADDED, lower_io=["past_*", "present*"])
    cache = [f"{at}.0.{kind}" for at in ("past_key_values", "present") for kind in ("key", "value")]
    assert dtypes_of(program) == {
        **dict.fromkeys(["input_ids", "attention_mask", "position_ids"], "INT64"),
        **dict.fromkeys(cache, "FLOAT16"),
        "logits": "FLOAT",
    }
    assert tdp.verify(model, program, samples=calls[:1]).ok
    assert_writes_the_same(model, program, THREE)
    assert_writes_the_same(model, program, [[7, 3]])

    for value in program.model.graph.inputs:  # As an earlier release named them.
        value.name = value.name.replace("past_key_values", "cache")
    assert_writes_the_same(model, program, ONE)


def test_a_hybrid_cache():
    model = decoder("lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2)
    program, calls = file_of(model, PADDED, THREE)
    assert dtypes_of(program).keys() >= {"past_conv.0", "present_conv.0", "past_key_values.1.key"}
    caches = [next(v for v in call.kwargs.values() if hasattr(v, "layers")) for call in calls[:3]]
    first, second, third = (cache.layers[0].conv_states[0] for cache in caches)
    assert first is None and not torch.equal(second, third)
    assert_writes_the_same(model, program, PADDED)


def test_a_recurrent_cache():
    model = decoder("mamba", state_size=4)
    program, _ = file_of(model, [[5], [9]], [[4], [8], [3]])
    assert dtypes_of(program).keys() >= {"past_conv.0", "past_recurrent.0", "present_recurrent.0"}
    assert_writes_the_same(model, program, [[7], [3]], tokens=6)


def test_a_loop_over_the_tokens_is_refused_with_a_remedy():
    class Steps(nn.Linear):
        def forward(self, tokens):
            return sum(nn.Linear.forward(self, token) for token in tokens.unbind(1))

    samples = [torch.randn(2, 3, 4), torch.randn(2, 5, 4)]
    with pytest.raises(ValueError, match=r"shape of 'tokens'.*steps of one token"):
        tdp.lower_precision(Steps(4, 4).eval(), torch.float16, samples)


def test_a_sliding_window_that_fills():
    model = decoder("mistral", sliding_window=4)
    program, _ = file_of(model, PADDED, THREE)
    assert_writes_the_same(model, program, PADDED, tokens=8)
    assert_writes_the_same(model, program, [[3, 4, 5, 6, 7, 8, 9]])


def test_a_static_cache_is_refused_with_a_remedy():
    model = decoder("llama")
    with tdp.record_samples(model) as calls:
        write(model, PADDED, cache_implementation="static")
    with pytest.raises(ValueError, match=r"StaticLayer is static.*cache_implementation='dynamic'"):
        tdp.lower_precision(model, torch.float16, calls)


def test_whisper_at_its_defaults():
    sizes = {"d_model": 16, "vocab_size": 50, "num_mel_bins": 4, "max_source_positions": 12}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**sizes, **tokens, init_std=0.3)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **tokens, is_multilingual=True, lang_to_id={"<|en|>": 2, "<|de|>": 3},
        task_to_id={"transcribe": 4}, no_timestamps_token_id=49,
    )  # fmt: skip
    part, transcribe = model.model.decoder, functools.partial(model.generate, max_new_tokens=4)
    with tdp.record_samples(part) as calls:
        transcribe(torch.randn(1, 4, 24))
    program = tdp.export(tdp.lower_precision(part, torch.float16, calls))
    assert tdp.verify(part, program, samples=calls[:3]).ok
    want = transcribe(mel := torch.randn(1, 4, 24))
    with tdp.substitute(part, program):
        assert torch.equal(transcribe(mel), want)

    # Only the branch for an empty cache reads the encoder's output.
    graph = program.model.graph
    (states,) = (value for value in graph.inputs if value.name == "encoder_hidden_states")
    assert {node.graph.name for node in states.consumers()} == {"then_branch"}
    empty = torch.zeros(1, 2, 0, 8).numpy()
    feeds = {
        value.name: empty for value in graph.inputs if value.name.startswith("past_key_values")
    }
    assert "past_key_values.0.encoder.key" in feeds
    feeds |= {"input_ids": [[1]], "encoder_hidden_states": torch.randn(1, 12, 16).numpy()}
    assert on_onnxruntime(program, **feeds)[-1].shape == (1, 2, 12, 8)


def with_optional(default):
    def forward(self, x, extra=None):
        return self.layer(x) + (default(x) if extra is None else extra)

    return module_of(forward, layer=nn.Linear(4, 4))


@pytest.mark.parametrize("default", [torch.zeros_like, torch.ones_like])
def test_an_argument_that_only_some_calls_have(default):
    model, x = with_optional(default), torch.randn(5, 4)
    samples = [(x[:2],), (x[:3], x[:3].cos())]
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples))
    assert tdp.verify(model, program, samples=samples).ok
    want = model(x)
    with tdp.substitute(model, program):
        torch.testing.assert_close(model(x), want, atol=1e-2, rtol=0)


def test_an_optional_mask_that_only_one_call_has():
    def forward(self, x, mask=None):
        return self.layer(x if mask is None else x * mask[..., None])

    model, x = module_of(forward, layer=nn.Linear(4, 4)), torch.randn(3, 7, 4)
    samples = [(x[:2, :5],), (x, (x[..., 0] > 0).float())]
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples))
    assert tdp.verify(model, program, samples=samples).ok


def test_without_a_neutral_value_the_argument_and_both_calls_are_named():
    model, x = with_optional(torch.sin), torch.randn(2, 4)
    with pytest.raises(ValueError, match="'extra' is in sample 1 and not in sample 0"):
        tdp.lower_precision(model, torch.float16, [(x,), (x, x)])

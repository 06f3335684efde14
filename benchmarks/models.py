"""Real architectures in five precision modes. Those named ``tiny-*`` need no download.

Every mode of a model starts from the same seeded float32 weights and inputs.
"""

import torch
import transformers

# The dtype of the weights and float inputs, and the autocast dtype.
MODES = {
    "fp32": (torch.float32, None),
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
    "autocast-fp16": (torch.float32, torch.float16),
    "autocast-bf16": (torch.float32, torch.bfloat16),
}
HALF_MODES = list(MODES)[1:]
TINY = ["tiny-llama", "tiny-mamba", "tiny-convnext"]
PRETRAINED = ["minilm", "distilgpt2", "flan-t5-enc", "whisper-enc"]
DYNAMIC = ["minilm", "distilgpt2", "flan-t5-enc", "tiny-llama"]

# The second text is shorter, so the batch has padding.
TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it runs back into the forest.",
    "Paris is the capital of France.",
]
_TEXT_MODELS = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", {}),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", {}),
    # With SDPA, T5 does not export even in float32.
    "flan-t5-enc": ("T5EncoderModel", "google/flan-t5-small", {"attn_implementation": "eager"}),
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class FirstOutput(torch.nn.Module):
    """A transformers model's logits or last hidden state, optionally under autocast."""

    def __init__(self, model, autocast=None):
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, x, mask=None):
        kwargs = {} if mask is None else {"attention_mask": mask}
        if self.autocast is None:
            return self.model(x, **kwargs)[0]
        with torch.autocast("cpu", dtype=self.autocast):
            return self.model(x, **kwargs)[0]


def tokenize(name, texts=TEXTS, length=16):
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TEXT_MODELS[name][1])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(
        texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return batch.input_ids, batch.attention_mask


def _tiny_decoder(kind, layers, **config):
    sizes = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes, **config)
    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 10:] = 0
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model, (torch.randint(3, 128, (2, 16)), mask)


def _load(name, layers):
    if name in _TEXT_MODELS:
        kind, repository, options = _TEXT_MODELS[name]
        model = getattr(transformers, kind).from_pretrained(
            repository, dtype=torch.float32, **options
        )
        return model, tokenize(name)
    if name == "whisper-enc":
        model = transformers.WhisperModel.from_pretrained(
            "openai/whisper-tiny", dtype=torch.float32
        )
        return model.encoder, (0.5 * torch.randn(1, 80, 3000),)
    if name == "resnet18":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
        return model, (torch.randn(1, 3, 224, 224),)
    if name == "tiny-llama":
        return _tiny_decoder("llama", layers, num_key_value_heads=2, head_dim=16)
    if name == "tiny-mamba":
        return _tiny_decoder("mamba", layers, state_size=8)
    config = transformers.AutoConfig.for_model(
        "convnext",
        image_size=32,
        num_stages=2,
        hidden_sizes=[16, 32],
        depths=[1, 1],
        layer_scale_init_value=0.5,
    )
    return transformers.AutoModel.from_config(config), (torch.randn(2, 3, 32, 32),)


def build(name, mode, dynamic=False, layers=2):
    """The module, its arguments, and keyword arguments for an export call."""
    torch.manual_seed(0)
    model, args = _load(name, layers)
    model.config.use_cache = False
    dtype, autocast = MODES[mode]
    args = tuple(a.to(dtype) if a.is_floating_point() else a for a in args)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    options = {"dynamic_shapes": (axes, axes)} if dynamic else {}
    return FirstOutput(model.to(dtype), autocast).eval(), args, options

"""python -m benchmarks.decoders: SmolLM2 in transformers.js, and Whisper. It needs Node.js."""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers

import torch_dtype_passes as tdp
from torch_dtype_passes.compat.trees import by_path
from torch_dtype_passes.exporter.capture.adapters import by_name
from torch_dtype_passes.samples.loop_calls import plain_call, wanted_by

from .measures import median_seconds, quiet, show
from .speech import RATE, SENTENCES, spoken

GUIDE = Path(__file__).parent.parent / "docs/guides/decoder.md"
SEEN = [["Once upon a time"], ["Water boils at", "The three largest cities in Japan are"]]
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "To make a cup of tea, first",
    "In 1969, the first people",
    "The difference between a cat and a dog is",
    "Dear Ms. Smith, thank you for",
    "Photosynthesis is the process",
    "1, 1, 2, 3, 5, 8,",
]
TOKENS = 20
# It follows the guide's own lines, which load the folder.
GENERATE = f"""
const texts = [];
for (const prompt of {json.dumps(PROMPTS)}) {{
  const written = await model.generate({{ ...tokenizer(prompt), max_new_tokens: {TOKENS} }});
  texts.push(written.tolist()[0].map(Number));
}}
console.log(JSON.stringify(texts));
"""


def smollm(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")

    def write(prompts, tokens):
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**batch, max_new_tokens=tokens, do_sample=False)[0].tolist()

    with tdp.record_samples(model) as calls:
        for prompts in SEEN:
            write(prompts, 4)
    lowered = tdp.lower_precision(model, torch.float16, calls)
    (folder / "decoder/onnx").mkdir(parents=True)
    tdp.export(lowered, f=folder / "decoder/onnx/model.onnx", external_data=False)
    for part in (model.config, model.generation_config, tokenizer):
        part.save_pretrained(folder / "decoder")
    print(*tdp.explain(lowered).lowering_summary, sep="\n")

    (script,) = re.findall(r"```js\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    (folder / "write.mjs").write_text(script + GENERATE, encoding="utf-8")
    install = "npm install --silent --ignore-scripts --no-package-lock @huggingface/transformers"
    subprocess.run(install.split(), cwd=folder, check=True)
    printed = subprocess.check_output(["node", "write.mjs"], cwd=folder, text=True)
    rows = []
    for prompt, got in zip(PROMPTS, json.loads(printed.splitlines()[-1]), strict=True):
        want = write([prompt], TOKENS)
        rows.append((prompt, "the same" if got == want else tokenizer.decode(got)))
    show(("prompt", "in transformers.js, beside float32's tokens"), rows)


def later_step(program, decoder, call):
    """On onnxruntime's CPU provider, with its cache filled."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    wanted = wanted_by(program.model)
    leaves = by_path(by_name(decoder.forward, *plain_call(decoder.forward, call, wanted)))
    pairs = zip(session.get_inputs(), wanted, strict=True)
    return functools.partial(session.run, None, {v.name: leaves[path].numpy() for v, path in pairs})


def whisper(_):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor, decoder = transformers.AutoProcessor.from_pretrained(name), model.model.decoder

    def transcribe(number):
        features = processor(spoken(number), sampling_rate=RATE, return_tensors="pt")
        return processor.batch_decode(model.generate(**features), skip_special_tokens=True)[0]

    with tdp.record_samples(model.model.encoder) as clips, tdp.record_samples(decoder, 6) as calls:
        transcribe(0)
    encoder = tdp.export(tdp.lower_precision(model.model.encoder, torch.float16, clips[:1]))
    one_file = tdp.export(tdp.lower_precision(decoder, torch.float16, calls))
    wanted = list(map(transcribe, numbers := range(1, len(SENTENCES))))
    with tdp.substitute(model.model.encoder, encoder), tdp.substitute(decoder, one_file):
        pairs = zip(wanted, map(transcribe, numbers), strict=True)
        show(
            ("float32", "half"), [(want, "the same" if got == want else got) for want, got in pairs]
        )

    later_only = tdp.export(tdp.lower_precision(decoder, torch.float16, calls[-3:]))
    steps = [later_step(program, decoder, calls[-1]) for program in (one_file, later_only)]
    ours, theirs = median_seconds(steps, 100)
    columns = "a later step, ms", "in a file of later steps only", "ratio"
    show(columns, [(f"{1000 * ours:.1f}", f"{1000 * theirs:.1f}", f"{ours / theirs:.2f}")])


@torch.no_grad()
def main():
    parts = {"smollm": smollm, "whisper": whisper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(parts))
    quiet()
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

"""flan-t5-small in float16, with its KV cache, judged on the text that it writes."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import torch_dtype_passes as tdp

model = AutoModelForSeq2SeqLM.from_pretrained(name := "google/flan-t5-small").eval()
tokenizer, towns = AutoTokenizer.from_pretrained(name), ["Paris", "Rome", "Tokyo", "Cairo"]
tasks = "Translate to German: The train to {} is late.", "In which country is {}?"
prompts = [task.format(town) for task in tasks for town in towns]


def write():
    batches = (tokenizer(p, return_tensors="pt", padding=True) for p in (prompts[:3], prompts[3:]))
    return [tokenizer.batch_decode(model.generate(**batch, max_new_tokens=12)) for batch in batches]


with tdp.record_samples(model.encoder) as encoding, tdp.record_samples(model.decoder, 6) as steps:
    in_float32 = write()
encoder = tdp.export(tdp.lower_precision(model.encoder, torch.float16, encoding, rescale=True))
decoder = tdp.export(tdp.lower_precision(model.decoder, torch.float16, steps, rescale=True))
with tdp.substitute(model.encoder, encoder), tdp.substitute(model.decoder, decoder):
    print("The same text:", (in_half := write()) == in_float32)

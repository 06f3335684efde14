"""Spoken English for the audio benchmarks, from a Piper voice that reads these phonemes."""

# ruff: noqa: RUF001

import functools
import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from .published_files import PIPER, first_output

RATE = 16000
SENTENCES = [
    "ðə wˈɛðɚ ɪz vˈɛɹi kˈoʊld ðɪs mˈɔːɹnɪŋ.",
    "plˈiːz klˈoʊz ðə dˈoːɹ wɛn juː lˈiːv ðə ɹˈuːm.",
    "ʃiː bˈɔːt θɹˈiː ɹˈɛd ˈæpəlz æt ðə mˈɑːɹkɪt.",
    "ðə tɹˈeɪn wɪl ɚɹˈaɪv ɪn ɐbˌaʊt tˈɛn mˈɪnɪts.",
    "maɪ bɹˈʌðɚ lˈaɪks tə ɹˈiːd bˈʊks ɐbˌaʊt hˈɪstɚɹi.",
    "wiː wˈɔːkt ɐlˈɔŋ ðə ɹˈɪvɚ ʌntˈɪl ɪt ɡɑːt dˈɑːɹk.",
]


@functools.cache
def spoken(number):
    """One sentence at 16 kHz, with a peak of 0.5. It is read without noise, so always alike."""
    config = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())
    table = config["phoneme_id_map"]
    ids = [i for phoneme in f"^{SENTENCES[number]}$" for i in (*table[phoneme], 0)]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    wave = first_output(hf_hub_download(*PIPER), feeds).flatten()
    wave = torch.fft.irfft(torch.fft.rfft(wave), len(wave) * RATE // config["audio"]["sample_rate"])
    return (wave / wave.abs().max() / 2).numpy()


def talk(numbers, seconds, gain=1.0, noise=1e-3, seed=0):
    """These sentences over and over, with pauses of up to two seconds, in white noise."""
    random, parts, length = np.random.default_rng(seed), [], int(seconds * RATE)
    while sum(map(len, parts)) < length:
        parts += spoken(random.choice(numbers)), np.zeros(random.integers(RATE // 4, 2 * RATE))
    wave = np.concatenate(parts)[:length] + random.normal(0, noise, length)
    return np.float32(gain * wave)

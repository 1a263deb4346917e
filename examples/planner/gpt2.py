"""A Hugging Face GPT-2 that learns to count. In this folder:

gpuyard plan gpt2:build --gpus 4
gpuyard train gpt2:build --gpus 4 --steps 200
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from gpuyard.planner import Training

WORDS, LENGTH = 512, 64


def counting():
    texts = (torch.arange(WORDS)[:, None] + torch.arange(LENGTH)) % WORDS
    return [{"input_ids": text, "labels": text} for text in texts]


def build():
    config = GPT2Config(
        vocab_size=WORDS,
        n_positions=LENGTH,
        n_embd=128,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return Training(
        model=GPT2LMHeadModel(config),  # it returns its own loss
        data=counting,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
        lr_factor=lambda step: min((step + 1) / 20, 1),
        max_grad_norm=1.0,
        batch_size=32,
    )

"""A model as a user might write it, in plain tensor code."""

import math

import torch
import torch.nn.functional as F
from families import with_exact_weights
from torch import nn


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = Norm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 80), nn.Linear(80, width)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x, is_real):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", F.normalize(q, dim=-1), k) * self.temperature.exp()
        weights = scores.masked_fill(~is_real[:, None, None], -1e9).softmax(-1)
        x = x + (weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)
        up = self.up(self.norm(x))
        return x + self.down(up * 0.5 * (1 + torch.erf(up / math.sqrt(2))) + F.softplus(up))


class OwnModel(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.tokens = nn.Embedding(90, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.head = nn.Linear(width, 40)
        self.scale = 1.0

    def forward(self, input_ids, attention_mask):
        x, is_real = self.tokens(input_ids), attention_mask > 0
        frequencies = 100.0 ** -torch.linspace(0, 1, x.size(2))
        x = x + torch.sin(torch.arange(x.size(1))[:, None] * frequencies).to(x.dtype)
        for block in self.blocks:
            x = block(x, is_real)
        pooled = (x * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        return self.head(pooled.tanh_()).log_softmax(-1) * self.scale


def own_model():
    return with_exact_weights(OwnModel())


TOKENS = torch.arange(2 * 11).view(2, 11) * 7 % 80
INPUTS = TOKENS, (TOKENS > 9).long()

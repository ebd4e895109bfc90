"""Prunes a sentence encoder, rounds it to four bits, and trains back the accuracy that this cost.

The task is to find the second half of a paragraph of Python's manual, given its first half. The
narrow model learns to imitate the float one on some paragraphs, and is scored on others.
"""

import copy
import random
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import torch_fakelowp as flp

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HALF = 20  # tokens
SCORED = 500


@torch.no_grad()
def show(name: str, model: Any, pairs: Tensor) -> None:
    firsts, seconds = (F.normalize(model(half)[0].mean(1)) for half in pairs.unbind(1))
    is_found = (firsts @ seconds.T).argmax(1) == torch.arange(len(pairs))
    print(f"{name:<18}{is_found.float().mean():.1%}", flush=True)


def train_back(teacher: Any, seen: Tensor, unseen: Tensor, steps: int, rate: float) -> None:
    """Both sets of tokens are (paragraph, half, position)."""
    show("float32", teacher, unseen)
    model = copy.deepcopy(teacher)
    model.embeddings.requires_grad_(False)
    masks = flp.prune(model, 0.5, include="encoder")
    flp.convert(model, flp.Int4Config(), include="encoder", inplace=True, trainable=True)
    show("pruned, 4 bits", model, unseen)

    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        tokens = seen[torch.randint(len(seen), (12,))].flatten(0, 1)
        with torch.no_grad():
            target = teacher(tokens)[0]
        optimizer.zero_grad()
        F.mse_loss(model(tokens)[0], target).backward()
        optimizer.step()
        schedule.step()
        flp.apply_masks(model, masks)  # only a SparseConfig layer keeps its zeros by itself
    show("trained, frozen", flp.convert(model), unseen)


def paragraphs() -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [text for topic in topics.values() for text in topic.split("\n\n")]
    rows = tokenizer(texts, add_special_tokens=False, truncation=True, max_length=2 * HALF)
    # The manual repeats itself, and no scored paragraph may be trained on.
    distinct = list({tuple(r[:HALF]): r for r in rows.input_ids if len(r) == 2 * HALF}.values())
    random.Random(0).shuffle(distinct)
    halves = F.pad(torch.tensor(distinct).view(-1, 2, HALF), (1, 0), value=tokenizer.cls_token_id)
    return F.pad(halves, (0, 1), value=tokenizer.sep_token_id)


if __name__ == "__main__":
    torch.manual_seed(0)
    data = paragraphs()
    train_back(AutoModel.from_pretrained(MODEL), data[SCORED:], data[:SCORED], 200, 7e-4)

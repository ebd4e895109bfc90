"""Prunes a small classifier to 90% zeros, fine-tunes it under its masks, and converts it.

Needs scikit-learn, for its copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torch_fakelowp as flp


def train(model: nn.Module, x: Tensor, y: Tensor, epochs: int, masks: dict[str, Tensor]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch], label_smoothing=0.1).backward()
            optimizer.step()
            flp.apply_masks(model, masks)


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images).float() / 16, torch.tensor(labels)
    seen, unseen = torch.randperm(len(x)).split(1300)

    def show(name: str, model: nn.Module) -> None:
        accuracy = (model(x[unseen]).argmax(1) == y[unseen]).float().mean()
        print(f"{name:<18}{accuracy:.1%}")

    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    train(model, x[seen], y[seen], 20, masks={})
    show("dense", model)
    masks = flp.prune(model, 0.9, calibration=[x[seen]])
    show("pruned", model)
    train(model, x[seen], y[seen], 20, masks)
    show("tuned, converted", flp.convert(model, flp.SparseConfig()))


if __name__ == "__main__":
    main()

"""Text, a picture and a sound, for the commands to run a model on."""

import math
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

SENTENCES = [
    "The night train to Vienna was late again, so we played cards on the platform.",
    "Add the flour slowly, and keep stirring until the sauce begins to thicken.",
    "The committee will publish its report on river pollution early next spring.",
    "My laptop restarts whenever I plug in the second monitor at the office.",
    "She scored twice in the last ten minutes and the crowd went wild.",
    "Interest rates stayed where they were, which surprised nobody in the market.",
    "A small telescope is enough to see the four largest moons of Jupiter.",
    "The film is too long, but its final scene is worth the wait.",
]


def read_samples(path: Path) -> list[str]:
    """One for each line that is not blank."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot decode {path} ({error}); save it as UTF-8") from None
    samples = [line.strip() for line in lines if line.strip()]
    if not samples:
        raise ValueError(f"{path} holds no text")
    return samples


def calibration_sentences() -> list[str]:
    """None of them is among `SENTENCES`."""
    return resources.files(__package__).joinpath("calibration.txt").read_text().splitlines()


def picture(side: int = 256) -> Tensor:
    """Clouds of colour, as RGB bytes. As in a photograph, coarse detail outweighs fine."""
    noise = torch.randn(3, side, side, generator=torch.Generator().manual_seed(0))
    frequencies = torch.fft.fftfreq(side)
    distance = torch.hypot(frequencies[:, None], frequencies).clamp(min=1 / side)
    clouds = torch.fft.ifft2(torch.fft.fft2(noise + noise.mean(0)) / distance**1.5).real
    return (128 + 50 * (clouds - clouds.mean()) / clouds.std()).clamp(0, 255).byte().movedim(0, -1)


def sound(rate: int, seconds: int = 4) -> Tensor:
    """Syllables of a gliding vowel, over a faint hiss."""
    time = torch.arange(rate * seconds) / rate
    pitch = 140 + 30 * torch.sin(2 * math.pi * 0.7 * time)
    resonance = 900 + 600 * torch.sin(2 * math.pi * 1.3 * time)
    harmonics = torch.arange(1, 25)[:, None]
    loudness = 1 / harmonics + torch.exp(-(((harmonics * pitch - resonance) / 200) ** 2))
    voice = (loudness * torch.sin(2 * math.pi * harmonics * pitch.cumsum(0) / rate)).sum(0)
    hiss = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return 0.1 * voice * torch.sin(2 * math.pi * 2 * time).clamp(min=0) + 0.003 * hiss

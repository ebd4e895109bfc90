"""Finds the files that a converted folder takes from its source, and the models among them."""

import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from .output_folder import RECORD

# Weights go by their usual names and not by their endings, since a model may need another .bin or
# .safetensors file, such as a speech model's n-grams or its adapter for each language.
_WHOLE_WEIGHTS = (
    "model.safetensors* model.*.safetensors model*-of-*.safetensors pytorch_model*.bin*"
)
_TORCH_WEIGHTS = [*_WHOLE_WEIGHTS.split(), "adapter_model.*"]
_OTHER_WEIGHTS = """
    tf_model*.h5* flax_model*.msgpack* rust_model.ot consolidated*.pth consolidated*.safetensors*
    model.pt model.pth *.ckpt *.ckpt.* optimizer.pt *.onnx *.onnx?data* *.ort openvino*.bin
    openvino*.xml *.gguf ggml*.bin *.tflite *.keras *.mlmodel *.mlpackage *.mlmodelc *.pte *.nemo
    checkpoint-[0-9]*
""".split()
# What git, the hub's client and an unfinished conversion keep in a folder is no part of the model.
_NOT_THE_MODELS = [".git", ".cache", ".*.partial", RECORD]
_TOKENIZER = """
    tokenizer* vocab* merges.txt *.model special_tokens_map.json added_tokens.json chat_template*
""".split()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def has_weights(folder: Path) -> bool:
    """Whether the folder has a whole model's weights, and not only an adapter's."""
    return any(any(folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS.split())


def read_json(path: Path) -> Any:
    """An absent file counts as empty."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _download(name: str, revision: str | None, skipped: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, ignore_patterns=skipped))
    except (OSError, ValueError) as error:
        raise OSError(f"{name} is no folder, and no model that can be fetched: {error}") from None


class SourceFiles:
    """A local folder, or the cache's copy of a model on the hub, less the weights at its top.

    ``models`` has the folder of each transformers model, relative to ``root``. There is one, at the
    top, unless sentence-transformers lists others.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.root = name, Path(name)
        if not self.root.is_dir():
            skipped = [form.format(p) for p in _OTHER_WEIGHTS for form in ("{}", "*/{}", "{}/*")]
            self.root = _download(name, revision, skipped + _TORCH_WEIGHTS)
        listed = [module["path"] for module in read_json(self.root / "modules.json")]
        self.is_sentence_model = bool(listed)
        modules = self._with_routes(PurePosixPath(), listed or [""])
        self.models = [path for path in modules if not listed or self._is_model(path)]

    def _with_routes(self, parent: PurePosixPath, names: Iterable[str]) -> Iterator[PurePosixPath]:
        for name in names:
            if (path := parent / name).is_absolute() or ".." in path.parts:
                raise ValueError(f"{self.name} lists {name!r}, which is no folder inside it")
            yield path
            for file in ("router_config.json", "config.json"):
                if {"types", "structure"} <= (config := read_json(self.root / path / file)).keys():
                    yield from self._with_routes(path, config["types"])
                    break

    def _is_model(self, path: PurePosixPath) -> bool:
        config = read_json(self.root / path / "config.json")
        is_adapter = (self.root / path / "adapter_config.json").exists()
        # A static embedding's config has this type, which transformers does not know.
        return is_adapter or config.get("model_type", "model2vec") != "model2vec"

    def name_of(self, model: PurePosixPath) -> str:
        """For transformers, which fetches the weights at the top itself, in one format."""
        return str(self.root / model) if model.name else self.name

    def to_copy(
        self, output: Path, inner: PurePosixPath | None = None
    ) -> dict[PurePosixPath, Path]:
        """Only ``models`` are converted, so any other subfolder's weights are among these."""
        inner, files = inner or PurePosixPath(), {}
        skipped = _NOT_THE_MODELS + _OTHER_WEIGHTS
        if inner in self.models:
            skipped += [*_TORCH_WEIGHTS, "config.json", "adapter_config.json"]
        for entry in (self.root / inner).iterdir():
            if _matches(entry.name, skipped):
                continue
            if not entry.is_dir():
                files[inner / entry.name] = entry
            elif not (
                (entry / RECORD).exists()
                or entry.resolve() == output.resolve()
                or entry.parent.resolve().is_relative_to(entry.resolve())  # a link to a parent
            ):
                files |= self.to_copy(output, inner / entry.name)
        return files

    def to_copy_under(self, adapter: Path, output: Path) -> dict[PurePosixPath, Path]:
        """As the base of an adapter. The files of two tokenizers must not mix."""
        replaced = _TOKENIZER if (adapter / "tokenizer_config.json").exists() else []
        return {n: f for n, f in self.to_copy(output).items() if not _matches(str(n), replaced)}

"""Optimizes a Hugging Face model, and saves it as a folder that transformers loads."""

import importlib
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from ..analysis.distance import predicts_tokens
from ..display.progress import announce
from ..display.tables import format_bytes, printable
from ..storage.replacing import replacing_folder
from .checkpoint import Checkpoint
from .library import import_transformers
from .measures import check_finite, describe_error, results_of, weight_bytes
from .output_folder import Source, check_output_folder, write_record
from .samples import SENTENCES, read_samples
from .sentence_model import sentence_results
from .source_files import SourceFiles
from .subject import Subject


class _Part:
    """One transformers model of the source, at ``path``. A model with routes has several."""

    def __init__(
        self, checkpoint: Checkpoint, path: PurePosixPath, texts: Sequence[str], folder: Path
    ) -> None:
        self.path, self.texts, self.subject = path, texts, Subject(checkpoint)
        self.spare = checkpoint.spare_weights()
        if checkpoint.is_gguf:  # before any use, since a tokenizer saves its last call's limit
            self.subject.processor.save_pretrained(folder / path)
        self.expected = self.subject.float_results(self.subject.inputs(texts))

    def save(self, folder: Path, files: dict[PurePosixPath, Path]) -> None:
        model = self.subject.model
        if model.can_generate() and self.path / "generation_config.json" in files:
            # That file is copied. transformers refuses to save some settings that it loads.
            model.generation_config = type(model.generation_config)()
        state = model.state_dict() | self.spare if self.spare else None
        model.save_pretrained(folder / self.path, state_dict=state)
        del self.subject.model  # to make room for the one that is loaded back

    def results_from(self, folder: Path) -> list[Tensor]:
        written = Subject(Checkpoint(str(folder / self.path), may_be_packed=True))
        return results_of(written.model, written.inputs(self.texts))


def _hold_out(texts: list[str]) -> tuple[list[str], list[str]]:
    """A few to measure the error on, and the rest. A single text has to serve as both."""
    step = max(-(-len(texts) // len(SENTENCES)), 2)
    return texts[::step], [text for index, text in enumerate(texts) if index % step] or texts


def _files_to_copy(origin: SourceFiles, parts: list[_Part], to: Path) -> dict[PurePosixPath, Path]:
    files: dict[PurePosixPath, Path] = {}
    for part in parts:
        if (adapter := part.subject.checkpoint.adapter) and adapter.base:
            base = SourceFiles(adapter.base, adapter.revision)
            inherited = base.to_copy_under(origin.root / part.path, to)
            files |= {part.path / name: file for name, file in inherited.items()}
    return files | origin.to_copy(to)


def _error(name: str, actual: list[Tensor], expected: list[Tensor], are_tokens: bool) -> str:
    check_finite(f"{name}, once converted,", actual)
    return describe_error(actual, expected, are_tokens)


def run_convert(
    name: str, folder: Path, bits: int, text: Path | None, task: str | None, **options: Any
) -> None:
    """``options`` are those of `optimize`."""
    scored, calibrating = (SENTENCES, []) if text is None else _hold_out(read_samples(text))
    check_output_folder(folder, source := Source.named(name))
    import_transformers()
    importlib.import_module("..hf", __package__)  # which refuses a transformers that cannot save
    announce(f"Loading {name}")
    origin = None if Path(name).is_file() else SourceFiles(name)
    names = {p: origin.name_of(p) for p in origin.models} if origin else {PurePosixPath(): name}
    if not names:
        raise ValueError(f"{name} holds no transformers model; call torch_fakelowp.optimize on it")
    if task and origin and origin.is_sentence_model:
        raise ValueError(f"--task was given, but {name} is a sentence model, whose modules set it")

    with replacing_folder(folder) as partial:
        parts = [
            _Part(Checkpoint(each, task), path, scored, partial) for path, each in names.items()
        ]
        if text is not None and not any(part.subject.reads_text for part in parts):
            raise ValueError(f"--text was given, but {name} does not read text")
        source = source.with_weights(part.subject.model for part in parts)
        check_output_folder(folder, source)
        files = _files_to_copy(origin, parts, folder) if origin else {}
        float_bytes = sum(weight_bytes(part.subject.model) for part in parts)
        are_tokens = all(predicts_tokens(part.subject.model) for part in parts)
        tried_on = parts[0].subject.describe(scored)
        embeddings = None
        if origin and origin.is_sentence_model:
            embeddings = sentence_results(name, origin.root, scored)
            check_finite(name, embeddings or [])

        announce(f"Optimizing to {bits} bits")
        for part in parts:
            part.subject.optimize(bits, calibrating, inplace=True, **options)

        announce(f"Saving {folder}")
        for part in parts:
            part.save(partial, files)
        for path, file in files.items():
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, partial / path)

        announce(f"Checking {folder}")
        found = [result for part in parts for result in part.results_from(partial)]
        expected = [result for part in parts for result in part.expected]
        errors = {"output": _error(name, found, expected, are_tokens)}
        if embeddings:
            found = sentence_results(str(partial), partial, scored) or []
            errors["sentence model"] = _error(name, found, embeddings, are_tokens=False)
        measured = [
            f"Error of the {what}: {error}, on {tried_on}" for what, error in errors.items()
        ]
        write_record(partial, source, measured)
        size = sum(path.stat().st_size for path in partial.rglob("*") if path.is_file())
        check_output_folder(folder, source)  # again, since minutes may have passed
    print(f"Folder: {printable(str(folder))} (import torch_fakelowp.hf before you load it)")
    print(f"Size: {format_bytes(size)}, where the float32 weights take {format_bytes(float_bytes)}")
    print("\n".join(measured))

"""Optimizes a Hugging Face model, and saves it as a folder that transformers loads."""

import importlib
import json
import shutil
from pathlib import Path, PurePosixPath

from ..display.progress import announce
from ..display.tables import format_bytes, printable
from ..storage.replacing import replacing_folder
from .measures import relative_error, results_of, weight_bytes
from .output_folder import Source, check_output_folder, write_record
from .pretrained import import_transformers
from .samples import SENTENCES, read_samples
from .subject import Subject

# Without these, sentence-transformers would guess how the model pools its tokens.
_SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
_FILES_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


def _copy_file(name: str, file: str, folder: Path) -> None:
    """If the model has it."""
    found = import_transformers().utils.cached_file(
        name, file, _raise_exceptions_for_missing_entries=False
    )
    if found is not None:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(found, folder / file)


def _copy_sentence_modules(name: str, folder: Path) -> None:
    _copy_file(name, listing := _SENTENCE_FILES[0], folder)
    if not (folder / listing).exists():
        return
    files = list(_SENTENCE_FILES[1:])
    for path in filter(None, (m["path"] for m in json.loads((folder / listing).read_bytes()))):
        if PurePosixPath(path).name != path or path == "..":
            raise ValueError(f"{listing} of {name} names {path!r}, which is no folder inside it")
        files += [f"{path}/{file}" for file in _FILES_OF_A_MODULE]
    for file in files:
        _copy_file(name, file, folder)


def _hold_out(texts: list[str]) -> tuple[list[str], list[str]]:
    """A few to measure the error on, and the rest. A single text has to serve as both."""
    step = max(-(-len(texts) // len(SENTENCES)), 2)
    return texts[::step], [text for index, text in enumerate(texts) if index % step] or texts


def run_convert(name: str, folder: Path, bits: int, text: Path | None) -> None:
    scored, calibrating = (SENTENCES, []) if text is None else _hold_out(read_samples(text))
    check_output_folder(folder, source := Source.named(name))
    import_transformers()
    importlib.import_module("..hf", __package__)  # which refuses a transformers that cannot save
    announce(f"Loading {name}")
    subject = Subject(name)
    if text is not None and not subject.reads_text:
        raise ValueError(f"--text was given, but {name} does not read text")
    check_output_folder(folder, source := source.with_weights(subject.model))
    model, inputs = subject.model, subject.inputs(scored)
    expected, float_bytes = subject.float_results(inputs), weight_bytes(model)

    announce(f"Optimizing to {bits} bits")
    subject.optimize(bits, calibrating, inplace=True)
    error = relative_error(results_of(model, inputs), expected)

    announce(f"Saving {folder}")
    with replacing_folder(folder) as partial:
        model.save_pretrained(partial)
        subject.processor.save_pretrained(partial)
        _copy_sentence_modules(name, partial)
        _copy_file(name, "LICENSE", partial)
        write_record(partial, source)
        size = sum(path.stat().st_size for path in partial.rglob("*") if path.is_file())
        check_output_folder(folder, source)  # again, since minutes may have passed
    print(f"Folder: {printable(str(folder))} (import torch_fakelowp.hf before you load it)")
    print(f"Size: {format_bytes(size)}, where the float32 weights take {format_bytes(float_bytes)}")
    print(f"Error of the output: {error:.2%}, on {subject.describe(scored)}")

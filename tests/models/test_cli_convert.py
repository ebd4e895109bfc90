"""`fakelowp convert` and `fakelowp bench`."""

import itertools
import json
import re
import signal
from pathlib import Path

import pytest
import torch
from families import tiny
from helpers import assert_same_bits, tiny_bert, tiny_language_model, tiny_llama, tiny_whisper

import torch_fakelowp as flp
from torch_fakelowp.cli import convert, main
from torch_fakelowp.cli.checkpoint import Checkpoint
from torch_fakelowp.cli.measures import weight_bytes
from torch_fakelowp.cli.subject import Subject

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES["num_attention_heads"] = 2


def language_model():
    model, tokenizer = tiny_language_model()
    model.generation_config.repetition_penalty = 1.25
    return model, tokenizer


def picture_size():
    return transformers.ViTImageProcessor(size={"height": 16, "width": 16})


def clip():
    config = transformers.CLIPConfig(
        text_config=SIZES | {"vocab_size": 10, "eos_token_id": 3, "bos_token_id": 2},
        vision_config=SIZES | {"image_size": 16, "patch_size": 4},
    )
    return transformers.CLIPModel(config), transformers.CLIPProcessor(
        picture_size(), language_model()[1]
    )


MODELS = {
    "encoder": lambda: tiny_bert("BertModel"),
    "language": language_model,
    "vision": lambda: (tiny("vit"), picture_size()),
    "speech": tiny_whisper,
    "two towers": clip,
}


@pytest.fixture
def save(tmp_path, monkeypatch, capsys):
    """Puts a model into the folder `m` of a new working directory."""
    monkeypatch.chdir(tmp_path)

    def put(kind="encoder", name="m"):
        for part in MODELS[kind]():
            part.save_pretrained(name)
        capsys.readouterr()

    return put


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("kind", MODELS)
def test_the_folder_holds_the_optimized_model_and_all_that_prepares_its_inputs(kind, save, capsys):
    save(kind)
    assert main(["convert", "m", "new/out"]) == 0
    printed = capsys.readouterr()
    steps = re.findall(r"^(\w+).* \.\.\.$", printed.err, re.M)
    assert steps == ["Loading", "Optimizing", "Saving", "Checking"]
    error = printed.out.splitlines()[-1]
    kl, percent = re.match(r"Error of the output: (?:KL (\S+) .*usual|([\d.]+)%)", error).groups()
    assert float(kl) < 0.01 if kind in ("language", "speech") else float(percent) < 10
    subject = Subject(Checkpoint("m"))
    given, written = ({path.name for path in Path(each).iterdir()} for each in ("m", "new/out"))
    assert written == given | {"fakelowp.json"}
    assert len({path.stat().st_mode for path in Path("new/out").iterdir()}) == 1
    loaded, (inputs,) = type(subject.model).from_pretrained("new/out"), subject.inputs(["the film"])
    with torch.no_grad():
        assert_same_bits(loaded(**inputs)[0], flp.optimize(subject.model)(**inputs)[0])
    assert kind != "language" or loaded.generation_config.repetition_penalty == 1.25

    times = ["time"] * (1 + (kind == "language"))
    for arguments in (["m"], ["new/out", "--batch", "2"]):
        assert main(["bench", *arguments]) == 0
        table = capsys.readouterr().out.partition("\n\n")[2].splitlines()
        assert [line.split()[0] for line in table] == ["float32", *times, "weights", "Error"]
    assert main(["info", "new/out"]) == 0
    shown = capsys.readouterr().out
    assert f"Source: m\n{error}\n" in shown
    assert "int8" in shown


def test_info_tells_what_changed_in_a_folder(save, capsys):
    save()
    assert [main(line.split()) for line in ("convert m out", "info m", "info no/m")] == [0, 1, 1]
    assert re.search("holds no converted model.*does not exist", capsys.readouterr().err, re.S)
    Path("out/notes.txt").write_text("mine")
    assert main("info out".split()) == 0
    Path("out/config.json").write_text(Path("out/config.json").read_text() + " ")
    assert main("bench out".split()) == 0
    assert "error is not known, since config.json was changed" in capsys.readouterr().out
    for name, harm, cause in [
        ("model.safetensors", lambda path: path.write_bytes(b""), "model.safetensors was changed"),
        ("tokenizer.json", Path.unlink, "tokenizer.json is missing"),
        ("fakelowp.json", lambda path: path.write_text("{"), "fakelowp.json is damaged"),
    ]:
        harm(Path("out", name))
        assert main("info out".split()) == 1
        assert cause in capsys.readouterr().err


def test_bench_takes_a_batch_and_a_length(save, capsys):
    save()
    save("vision", "v")
    assert main("bench m --batch 3 --length 11".split()) == 0
    assert "time on 3 x 11 tokens" in capsys.readouterr().out
    assert main("convert m out".split()) == 0
    for arguments, cause in {
        "m --length 99": "takes at most 16 tokens",
        "v --length 9": "does not read text",
        "out --bits 4": "converted already",
    }.items():
        assert main(["bench", *arguments.split()]) == 1
        assert cause in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main("bench m --batch 0".split())


def test_excluded_modules_stay_float(save, capsys):
    save("language")
    assert main("convert m out --exclude *.mlp --exclude *.o_proj".split()) == 0
    layers = flp.summary(transformers.AutoModelForCausalLM.from_pretrained("out")).layers
    left = {layer.name.split(".")[-1] for layer in layers if layer.reason == "excluded"}
    assert left == {"gate_proj", "up_proj", "down_proj", "o_proj"}
    assert main("convert m other --exclude mpl".split()) == 1
    assert "mpl" in capsys.readouterr().err
    assert not Path("other").exists()


@pytest.mark.parametrize(("option", "attention"), [("", "int"), ("--attention float32", "float32")])
def test_the_folder_has_the_chosen_attention(save, option, attention, capsys):
    save("language")
    assert main(f"convert m out {option}".split()) == main("info out".split()) == 0
    assert f"Attention: {attention}" in capsys.readouterr().out
    source, written = map(transformers.AutoModelForCausalLM.from_pretrained, ("m", "out"))
    tokens = torch.randint(source.config.vocab_size, (2, 12))
    expected = flp.optimize(source, attention=attention)
    assert flp.summary(written).attention == flp.summary(expected).attention
    assert_same_bits(written(tokens).logits, expected(tokens).logits)


def test_a_task_does_not_take_another_tasks_head(save, capsys):
    for part in tiny_bert("BertForSequenceClassification"):
        part.save_pretrained("m")
    assert main("convert m out --task token-classification".split()) == 1
    assert "which has no head for token-classification" in capsys.readouterr().err


def change_config(**fields):
    path = Path("m/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_masked_model_does_not_become_a_language_model(save, capsys):
    for part in tiny_bert("BertForPreTraining"):
        part.save_pretrained("m")
    assert main("convert m out --task text-generation".split()) == 1
    assert "attends to later tokens" in capsys.readouterr().err


def test_a_speech_model_loses_its_head(save):
    save("speech")
    assert main("convert m out --task feature-extraction".split()) == 0
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["WhisperModel"]


def test_a_head_that_the_config_does_not_name(save, capsys):
    for part in tiny_bert("BertForSequenceClassification"):
        part.save_pretrained("m")
    change_config(architectures=["BertModel"])
    assert main("bench m".split()) == 0
    assert re.search("only a part is measured.*classifier.*--task", capsys.readouterr().err)
    for task in ("feature-extraction", "text-classification"):
        assert main(["convert", "m", task, "--task", task]) == 0


def test_an_unknown_class_is_named(save, capsys):
    save("language")
    change_config(architectures=["MyLlama"], tie_word_embeddings=True)
    main("convert m out".split())
    assert "transformers has no MyLlama" in capsys.readouterr().err


def test_a_task_chooses_the_head(save, capsys):
    model, tokenizer = tiny_bert("BertForMaskedLM")
    for part in (model, tokenizer):
        part.save_pretrained("m")
    assert main("convert m out --task feature-extraction".split()) == 0
    assert "has no pooler" in capsys.readouterr().err
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["BertModel"]
    inputs = tokenizer("the film", return_tensors="pt")
    found = transformers.AutoModel.from_pretrained("out")(**inputs)[0]
    torch.testing.assert_close(found, model.eval().bert(**inputs)[0], atol=0.05, rtol=0)
    for task, cause in {
        "token-classification": "has no head for",
        "image-classification": "image-classification",
    }.items():
        assert main(["convert", "m", "other", "--task", task]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["encoder", "language"])
def test_four_bits_calibrate_on_the_text_that_is_not_scored(kind, save, capsys):
    save(kind)
    weights = {}
    for name, lines in {"none": "", "a": "good film", "b": "bad film", "c": "good the is"}.items():
        Path("text").write_text(lines.replace(" ", "\n"))
        assert main(["convert", "m", name, "--bits", "4", *["--text", "text"] * bool(lines)]) == 0
        weights[name] = Path(name, "model.safetensors").read_bytes()
    assert weights["none"] != weights["a"] == weights["b"] != weights["c"]
    assert '"int4"' in Path("a/config.json").read_text()
    assert "without calibration" not in capsys.readouterr().err


def test_a_sentence_model_keeps_its_pooling(save):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    save(name="base")
    model = sentence_transformers.SentenceTransformer("base")
    model[1] = type(model[1])(32, "cls")
    model.save("m")
    assert main(["convert", "m", "out"]) == 0
    loaded = sentence_transformers.SentenceTransformer("out")
    assert loaded.encode("the film") == pytest.approx(model.encode("the film"), abs=0.05)
    Path("m/modules.json").write_text(json.dumps([{"path": "../base"}]))
    assert main(["convert", "m", "other"]) == 1
    assert not Path("other").exists()


def test_only_an_empty_folder_or_an_untouched_conversion_is_replaced(save, capsys):
    save()
    save(name="other")
    Path("out").mkdir()
    for bits in ("8", "4"):
        assert main(["convert", "m", "out", "--bits", bits]) == 0
        assert ('"int4"' in Path("out/config.json").read_text()) == (bits == "4")

    def assert_refused(command, cause):
        before = snapshot()
        capsys.readouterr()
        assert main(["convert", *command.split()]) == 1
        assert cause in capsys.readouterr().err
        assert snapshot() == before

    assert_refused("m m", "will not overwrite m: it is not empty")
    assert_refused("m .", "it is not empty")
    assert_refused("m m/config.json/out", "config.json is a file")
    assert_refused("other out", "it holds a conversion of m")
    save(name="other/m")
    assert_refused("other/m out", "it holds a conversion of another m")
    assert_refused("./absent new", "./absent is no folder")
    assert_refused("m/config.json new", "is a file; name the model's folder")
    assert_refused("out again", "out is quantized already")
    Path("out/notes").mkdir()
    Path("out/notes/mine").write_text("mine")
    assert_refused("m out", "its file notes/mine was added or changed")
    Path("out/notes/mine").unlink()
    Path("out/tokenizer_config.json").write_text("{}")
    assert_refused("m out", "its file tokenizer_config.json was added or changed")


def fill_the_disk(*_):
    raise OSError("No space left on device")


@pytest.mark.parametrize(
    ("fault", "status"), [(fill_the_disk, 1), (lambda *_: signal.raise_signal(signal.SIGTERM), 130)]
)
def test_a_run_that_stops_while_saving_leaves_nothing(fault, status, save, monkeypatch):
    save()
    assert main(["convert", "m", "old"]) == 0
    before = snapshot()
    monkeypatch.setattr(convert, "write_record", fault)
    for folder in ("old", "new/out"):
        assert main(["convert", "m", folder]) == status
        assert snapshot() == before


@pytest.mark.parametrize("moves", range(1, 10, 2))
def test_a_stop_while_the_files_are_exchanged_brings_the_old_ones_back(moves, save, monkeypatch):
    save()
    assert main(["convert", "m", "out", "--bits", "4"]) == 0
    before, rename, count = snapshot(), Path.rename, itertools.count(1)

    def rename_and_stop(*paths):
        rename(*paths)
        if next(count) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_stop)
    assert main(["convert", "m", "out"]) == 130
    assert snapshot() == before


def test_a_tied_weight_counts_once():
    model = tiny_llama(tie_word_embeddings=True)
    assert weight_bytes(model) == 4 * model.num_parameters()


def test_four_bits_that_no_layer_takes_are_reported(save, capsys):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1])
    for part in (transformers.ResNetModel(config), picture_size()):
        part.save_pretrained("m")
    assert main(["convert", "m", "out", "--bits", "4"]) == 0
    assert "no layer of m takes 4 bits" in capsys.readouterr().err


def test_a_model_that_cannot_take_its_tokenizers_output_is_named(save, capsys):
    for part in (tiny_llama(vocab_size=3), language_model()[1]):
        part.save_pretrained("m")
    assert main(["convert", "m", "out"]) == 1
    assert "m fails in float32" in capsys.readouterr().err


def test_what_a_model_lacks_is_named(save, capsys):
    save("vision")
    Path("text").write_text("words")
    assert main(["convert", "m", "out", "--text", "text"]) == 1
    assert "m does not read text" in capsys.readouterr().err
    Path("m/preprocessor_config.json").unlink()
    assert main(["bench", "m"]) == 1
    assert "m has no tokenizer or processor" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["convert m out", "bench m", "demo --model m"])
def test_an_old_transformers_is_named(command, save, monkeypatch, capsys):
    import transformers as current  # which replaces its own module as it loads

    monkeypatch.setattr(current, "__version__", "4.55.4")
    assert main(command.split()) == 1
    assert re.search(
        r"needs transformers \S+ or later, and you have 4.55.4", capsys.readouterr().err
    )

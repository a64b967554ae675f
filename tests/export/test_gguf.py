"""GGUF files. The tests that take `llama_cpp` run a real llama.cpp, if its programs are on the path."""

import contextlib
import io
import json
import shutil
import subprocess
from importlib import resources

import gguf
import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from typer.testing import CliRunner

from hf_hybrid_gdn import export
from hf_hybrid_gdn.cli import app
from tests import tiny
from tests.serve.servers import client_of

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "rms_norm_eps": 1e-5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEXT = resources.files("hf_hybrid_gdn.evaluation").joinpath("sample.txt").read_text("utf-8")


def student(layers="GAGA", tokenizer=None, **options):
    model = tiny.hybrid(layers, **SHAPE | options)
    model.teacher_tokenizer = tokenizer or tiny.tokenizer()
    return model


@pytest.fixture
def llama_cpp(tmp_path):
    """Opens a file in llama.cpp's server, and gives a function that posts to it."""
    if shutil.which("llama-server") is None:
        pytest.skip("needs llama.cpp")

    @contextlib.contextmanager
    def opened(file):
        command = ["llama-server", "--model", str(file), "--host", "127.0.0.1", "--threads", "1", "--ctx-size", "512"]
        command += ["--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
        with client_of(command, tmp_path / "log") as client:
            root = str(client.base_url).removesuffix("v1/")
            yield lambda path, **body: client.post(root + path, cast_to=object, body=body)

    return opened


def engine_log_probabilities(post, prompts):
    """[prompts, vocabulary], for the token after each."""
    rows = torch.empty(len(prompts), tiny.VOCAB)
    for row, prompt in zip(rows, prompts, strict=True):
        # The grammar keeps the reply to a whole character. The probabilities are those from before it applies.
        options = {"n_predict": 1, "n_probs": tiny.VOCAB, "cache_prompt": False, "grammar": 'root ::= "a"'}
        (step,) = post("completion", prompt=prompt.tolist(), **options)["completion_probabilities"]
        for each in step["top_logprobs"]:
            row[each["id"]] = each["logprob"]
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}},
        {"rope_parameters": YARN},
        {"family": "qwen3"},
    ],
    ids=["llama", "linear", "yarn", "qwen3"],
)
@torch.no_grad()
def test_llama_cpp_equals_transformers_and_survives_quantisation(options, llama_cpp, tmp_path):
    model, ids = student(**options), tiny.tokens(1, 300)
    lengths = [1, 2, 7, 70, 150, 300]
    expected = model(ids).logits[0, [length - 1 for length in lengths]].log_softmax(-1)
    for precision in ("f32", "f16", "q8_0"):
        export(model, tmp_path / f"{precision}.gguf", dtype=precision)
    subprocess.run(["llama-quantize", "f32.gguf", "later.gguf", "q8_0"], cwd=tmp_path, check=True, capture_output=True)

    for name in ("f32", "f16", "q8_0", "later"):
        with llama_cpp(tmp_path / f"{name}.gguf") as post:
            found = engine_log_probabilities(post, [ids[0, :length] for length in lengths])
        assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.005
        if name == "f32":
            tiny.close(found, expected, 1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@torch.no_grad()
def test_a_recent_llama_cpp_takes_any_layout_and_biases(family, tmp_path):
    library = pytest.importorskip("llama_cpp", "0.3.38")
    model, ids = student("AGGAG", family=family), tiny.tokens(1, 200)
    expected = model(ids).logits[0].log_softmax(-1)
    # In q8_0 these random weights lose 0.003 by their own rounding, and llama.cpp rounds the activations as well.
    for precision, limit in {"f32": 1e-5, "f16": 1e-4, "q8_0": 0.01}.items():
        path = export(model, tmp_path / f"{precision}.gguf", dtype=precision).path
        engine = library.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
        engine.eval(ids[0].tolist())
        found = torch.from_numpy(engine.scores[:200]).log_softmax(-1)
        assert (expected.exp() * (expected - found)).sum(-1).mean() < limit


def byte_level(kind):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator([TEXT, "12 345 " * 50], trainers.BpeTrainer(vocab_size=590, **options))
    learnt = json.loads(core.to_str())["model"]
    return kind(vocab=learnt["vocab"], merges=list(map(tuple, learnt["merges"])))


def sentence_piece(folder):
    file = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 590, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT.split(". ")), model_writer=file, **options)
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GPT2Tokenizer, Qwen2Tokenizer, "SentencePiece"])
def test_llama_cpp_cuts_text_as_the_tokenizer_does(kind, llama_cpp, tmp_path):
    tokenizer = sentence_piece(tmp_path) if kind == "SentencePiece" else byte_level(kind)
    export(student(tokenizer=tokenizer, vocab_size=600), tmp_path / "student.gguf")
    text = f"{TEXT[:900]} It'S 12345, naïve 日本語 🙂\n\n  end.{tokenizer.eos_token}"
    with llama_cpp(tmp_path / "student.gguf") as post:
        assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids


def test_the_command_writes_the_template_the_stops_and_any_layout(tmp_path):
    model = student("AGGAG")
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(tmp_path / "student")
    command = ["export", str(tmp_path / "student"), str(tmp_path / "student.GGUF"), "--dtype", "bf16"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and "not evenly spaced" in result.stderr

    reader = gguf.GGUFReader(tmp_path / "student.GGUF")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert fields["qwen35.attention.recurrent_layers"] == [False, True, True, False, True]
    assert fields["tokenizer.chat_template"] == tiny.tokenizer().chat_template
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (0, 7)
    (key,) = (tensor for tensor in reader.tensors if tensor.name == "blk.3.attn_k.weight")
    stored = torch.from_numpy(gguf.dequantize(key.data, key.tensor_type))
    assert stored.equal(model.model.layers[3].self_attn.k_proj.weight.bfloat16().float())
    assert "already exists" in CliRunner().invoke(app, command).stderr


def word_level():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))


def cut_at_spaces():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_parameters": LLAMA3}, "table of frequencies"),
        ({"attention_bias": True}, "output bias"),
        ({"window": 5}, "keeps a window.*keep=0.25"),
        ({"tokenizer": word_level()}, "neither byte-level BPE"),
        ({"tokenizer": cut_at_spaces()}, "cuts words in none of the ways"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(student(**options), tmp_path / "student.gguf")
    assert not list(tmp_path.iterdir())


def test_rounding_beyond_the_tolerance_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="above the tolerance"):
        export(student(), tmp_path / "student.gguf", dtype="q8_0", tolerance=1e-3)
    assert not list(tmp_path.iterdir())

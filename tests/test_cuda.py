"""What needs a GPU: fla's kernels, and conversion under CUDA graphs."""

import copy
import dataclasses
import time

import pytest
import torch
from peft import get_peft_model
from transformers import CompileConfig, DynamicCache

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, lora_config
from hf_hybrid_gdn.convert.align import polish
from hf_hybrid_gdn.model import dispatch, window_attention
from hf_hybrid_gdn.model.layout import TokenLayout
from hf_hybrid_gdn.model.recurrence import chunked_gated_delta_rule, reference_gated_delta_rule
from hf_hybrid_gdn.recall.cells import Cell
from hf_hybrid_gdn.recall.training import train_seeds
from hf_hybrid_gdn.teachers import capture
from hf_hybrid_gdn.teachers.sampling import sample_text
from hf_hybrid_gdn.training import stepping
from tests import families, tiny
from tests.distill import runs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
RECIPE = Recipe(steps=12, batch_size=2, sequence_length=128, polish_steps=8, polish_length=256)


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def half_hybrid(window, dtype=torch.bfloat16):
    return tiny.hybrid(window=window, hidden_size=48, head_dim=64, num_attention_heads=3, num_key_value_heads=1).to(
        "cuda", dtype
    )


def convert(**options):
    options = {"recipe": RECIPE, "calibration": tiny.tokens(40, 128), "progress": False} | options
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(head_dim=64), **options)


@pytest.mark.parametrize("width", [64, 128])
def test_fla_equals_the_token_loop(width):
    if dispatch._fla_refuses_backward():
        pytest.skip("fla refuses the backward pass with this Triton")
    for log_decay in (None, 0.0, -30.0, -1e4):
        inputs = [x.cuda() for x in tiny.recurrence_inputs(200, width)]
        inputs[:3] = [x.bfloat16() for x in inputs[:3]]
        if log_decay is not None:
            inputs[3][:, 5::7] = log_decay
        expected = tiny.with_gradients(reference_gated_delta_rule, [x.double() for x in inputs])
        errors = list(map(distance, tiny.with_gradients(dispatch.fla_gated_delta_rule, inputs), expected))
        print(f"head size {width}, log-decay {log_decay}: output, state, gradients", *(f"{e:.4f}" for e in errors))
        assert all(error < 0.02 for error in errors)


@pytest.mark.parametrize(("width", "window"), [(64, 256), (128, 7)])
def test_the_flash_window_equals_the_blocks_in_fp64(width, window, monkeypatch):
    def attend(q, entries):
        recent = torch.nn.functional.pad(entries, (0, 0, 0, 0, 0, 0, window, 0))
        index = torch.arange(700, device="cuda").expand(2, -1)
        return window_attention.window_attention(
            q, recent, entries[:, None, :4], index, width**-0.5, None, TokenLayout()
        )

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, 700, *shape, width, generator=generator).cuda().bfloat16() for shape in ((6,), (2, 2))]
    expected = tiny.with_gradients(attend, [x.double() for x in inputs])
    monkeypatch.delattr(window_attention, "_in_blocks")
    errors = list(map(distance, tiny.with_gradients(attend, inputs), expected))
    print(f"head size {width}: output, log-mass, gradients", *(f"{error:.4f}" for error in errors))
    assert max(errors) < 0.01


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_a_head_wise_conversion_repeats_and_decodes(family, replays, monkeypatch):
    teacher = families.teacher(family, head_dim=16, hidden_size=64).to("cuda", torch.bfloat16)
    recipe = dataclasses.replace(RECIPE, tokens=4096, ranking_steps=4, gate_steps=4, polish_short_length=64)
    # Enough steps for the graph of each kind of row to be replayed.
    recipe = dataclasses.replace(recipe, polish_steps=16, polish_reach=512)
    options = {"keep_heads": 0.4, "window": 16, "recipe": recipe, "progress": False}
    student = HybridGDNForCausalLM.from_teacher(teacher, **options)
    assert not student.conversion_report["polish"]["reverted"]
    if family == "llama":
        monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
        tiny.close(HybridGDNForCausalLM.from_teacher(teacher, **options).state_dict(), student.state_dict(), 0)
    exact, modes = copy.deepcopy(student).float(), [None, "static"] if family == "llama" else [None]
    replays.clear()
    assert all(generation_error(student.half(), exact, cache_implementation=mode) < 0.04 for mode in modes)
    assert bool(replays) == (family == "llama")


def test_chunked_equals_the_token_loop():
    inputs = [x.cuda() for x in tiny.recurrence_inputs(200, 64)]
    expected = tiny.with_gradients(reference_gated_delta_rule, [x.double() for x in inputs])
    assert all(e < 1e-5 for e in map(distance, tiny.with_gradients(chunked_gated_delta_rule, inputs), expected))


@torch.no_grad()
def test_fla_follows_caches_pads_and_packing(window):
    model, exact, ids = half_hybrid(window), half_hybrid(window).float(), tiny.tokens(1, 130).cuda()
    cache = DynamicCache(config=model.config)
    pieces = torch.cat([model(piece, cache=cache).logits for piece in ids.split([1, 2, 61, 1, 65], 1)], 1)
    assert model.last_backend == "fla" and distance(pieces, exact(ids).logits) < 0.04

    padded = model(ids, (torch.arange(130) >= 9)[None].cuda()).logits
    assert distance(padded[:, 9:], exact(ids[:, 9:]).logits) < 0.04
    lengths = [1, 2, 70, 1, 56]
    packed = model(ids, position_ids=torch.cat([torch.arange(n) for n in lengths])[None].cuda()).logits
    assert distance(packed, torch.cat([exact(part).logits for part in ids.split(lengths, 1)], 1)) < 0.04


@torch.no_grad()
def test_fla_does_not_tune_again_for_a_new_length(monkeypatch):
    import triton.testing

    model = half_hybrid(None)
    model(tiny.tokens(1, 100).cuda())
    benchmarks = []
    monkeypatch.setattr(triton.runtime.Autotuner, "_bench", lambda *a, **k: benchmarks.append(a) or [0.0] * 3)
    for length in (65, 128, 333, 500):
        start = time.perf_counter()
        model(tiny.tokens(1, length).cuda()).logits.sum().item()
        print(f"length {length}: {time.perf_counter() - start:.3f} s")
    assert model.last_backend == "fla" and not benchmarks


def batch_with(layout):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ([1, 2, 70, 57], [130])])
    given = {"packed": {"position_ids": positions}, "padded": {"attention_mask": torch.arange(260).view(2, -1) >= 9}}
    return tiny.tokens(2, 130).cuda(), {name: x.cuda() for name, x in given.get(layout, {}).items()}


def gradient_error(fused, exact, ids, inputs):
    """The largest distance from the token loop's gradients."""
    exact.config.recurrence_backend = "reference"
    for model in (fused, exact):
        model(ids, use_cache=False, **inputs).logits[:, 9:].double().square().mean().backward()
    errors = {name: distance(p.grad, exact.get_parameter(name).grad) for name, p in fused.named_parameters()}
    return max(error for name, error in errors.items() if "decay" not in name)


@pytest.mark.parametrize("layout", ["plain", "packed", "padded"])
def test_fused_gradients_equal_the_token_loops(layout):
    if dispatch._fla_refuses_backward():
        pytest.skip("fla refuses the backward pass with this Triton")
    fused, exact = half_hybrid(None), half_hybrid(None).double()
    assert gradient_error(fused, exact, *batch_with(layout)) < 0.1 and fused.last_backend == "fla"


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


def generation_error(model, exact, **options):
    """How far the logits of a left-padded generation are from the token loop's on the same tokens."""
    ids, mask = tiny.tokens(2, 70).cuda(), (torch.arange(140).view(2, -1) >= 9).long().cuda()
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **options
    )
    exact.config.recurrence_backend = "reference"
    rows = [exact(row[None, pads:]).logits[0, -13:-1] for row, pads in zip(output.sequences, (9, 0), strict=True)]
    return distance(torch.stack(output.logits, 1), torch.stack(rows))


@pytest.mark.parametrize("chunk", [None, 32])
def test_a_static_cache_decodes_from_a_graph(window, chunk, replays):
    model, exact = half_hybrid(window), half_hybrid(window).float()
    assert generation_error(model, exact, prefill_chunk_size=chunk) < 0.04 and not replays
    for count in (10, 20):
        assert generation_error(model, exact, cache_implementation="static", prefill_chunk_size=chunk) < 0.04
        assert len(replays) == count


def test_a_loaded_student_is_distilled_and_then_decodes_from_a_graph(tmp_path, replays):
    runs.student(teacher=tiny.teacher(head_dim=64)).save_pretrained(tmp_path / "student")
    model = HybridGDNForCausalLM.from_pretrained(
        tmp_path / "student", dtype=torch.bfloat16, recurrence_backend="chunked"
    )
    options = {"use_cpu": False, "bf16": True, "max_steps": 8, "evaluation": runs.ROWS}
    trainer = runs.trainer(model, tmp_path, teacher=tiny.teacher(head_dim=64), **options)
    before = trainer.evaluate()["eval_kl"]
    trainer.train()
    assert trainer.evaluate()["eval_kl"] < before
    half_hybrid(None).save_pretrained(tmp_path / "other")
    loaded = HybridGDNForCausalLM.from_pretrained(tmp_path / "other", device_map="cuda")
    assert generation_error(loaded, half_hybrid(None).float(), cache_implementation="static") < 0.04 and replays


def test_the_orthogonal_read_is_fused_and_decodes_from_a_graph(window, replays):
    model, exact = half_hybrid(window, torch.float16), half_hybrid(window, torch.float32)
    model.config.readout = exact.config.readout = "orthogonal"
    assert generation_error(model, exact, cache_implementation="static") < 0.04 and replays
    layers = convert(window=window, readout="orthogonal").conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_fused_orthogonal_read_has_the_token_loops_gradients(layout):
    fused, exact = half_hybrid(None), half_hybrid(None).double()
    fused.config.readout = exact.config.readout = "orthogonal"
    assert gradient_error(fused, exact, *batch_with(layout)) < 0.1


@pytest.mark.parametrize(("stage", "lora"), [("align", False), ("kl", False), ("kl", True)])
def test_a_fade_is_learnt_and_resumed(tmp_path, stage, lora):
    def run(checkpoint):
        torch.manual_seed(0)
        model = runs.student(teacher=tiny.teacher(head_dim=64), readout="orthogonal", dtype="bfloat16")
        model.config.recurrence_backend = "chunked"
        model = get_peft_model(model, lora_config(r=4)) if lora else model
        options = {"use_cpu": False, "bf16": True, "max_steps": 8, "save_strategy": "steps", "save_steps": 4}
        options |= {"stage": stage, "fade_readout": True, "evaluation": runs.ROWS}
        trainer = runs.trainer(model, tmp_path, teacher=tiny.teacher(head_dim=64), **options)
        model.config.readout = "plain"
        untrained = trainer.evaluate()["eval_loss"]
        model.config.readout = "orthogonal"
        trainer.train(checkpoint)
        assert model.config.readout == "plain"
        return untrained, trainer.evaluate()["eval_loss"]

    (untrained, whole), (_, resumed) = run(None), run(tmp_path / "checkpoint-4")
    assert whole < untrained and abs(resumed - whole) < 0.2 * (untrained - whole)


def test_a_recall_run_from_graphs_learns_as_an_eager_one(monkeypatch):
    cell, device = Cell(32, 32, "gdn", "orthogonal", steps=120), torch.device("cuda", 0)
    together = train_seeds(cell, [0, 1], device)
    monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
    assert train_seeds(cell, [1], device) == together[1:] and together[0]["curve"] != together[1]["curve"]


def test_adapters_reach_the_graph(replays):
    model, exact = (
        tiny.scramble(get_peft_model(half_hybrid(None, dtype), lora_config(r=2, lora_alpha=1)), 1)
        for dtype in (torch.float16, torch.float32)
    )
    assert generation_error(model, exact, cache_implementation="static") < 0.04 and replays


def test_torch_compile_is_still_there():
    options = {"cache_implementation": "static", "compile_config": CompileConfig(backend="eager", mode=None)}
    model = half_hybrid(None)
    assert generation_error(model, half_hybrid(None).float(), **options) < 0.04 and model.last_backend == "reference"


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts_work_beside_the_fused_step(options):
    model, ids = half_hybrid(None, torch.float16), tiny.tokens(1, 6).repeat(1, 3).cuda()
    expected = half_hybrid(None, torch.float32).generate(ids, max_new_tokens=6, **options)
    assert model.generate(ids, max_new_tokens=6, **options).equal(expected)
    if "num_beams" in options:
        assert model.generate(ids, max_new_tokens=6, cache_implementation="static", **options).equal(expected)


@torch.no_grad()
def test_a_decoding_step_does_not_wait_for_the_gpu(window):
    model, ids = half_hybrid(window), tiny.tokens(1, 70).cuda()
    cache = model(ids[:, -1:], cache=model(ids).cache).cache
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids[:, -1:], cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 72


def test_the_teacher_writes_the_same_text_from_a_graph(replays):
    texts = [
        sample_text(tiny.hybrid("AA").to("cuda", dtype), None, 64, 8, torch.Generator().manual_seed(0))
        for dtype in (torch.float32, torch.float16)
    ]
    assert replays and (texts[0] == texts[1]).all(1).float().mean() > 0.7


def test_gradients_fall_back_where_fla_refuses(monkeypatch):
    monkeypatch.setattr(dispatch, "_fla_refuses_backward", lambda: True)
    model, ids = half_hybrid(None), tiny.tokens(1, 100).cuda()
    model(ids, labels=ids).loss.backward()
    assert model.last_backend == "chunked" and all(p.grad.isfinite().all() for p in model.parameters())


def test_a_model_on_the_cpu_ignores_fla():
    model = half_hybrid(None).cpu()
    assert model(tiny.tokens(1, 9)).logits.isfinite().all() and model.last_backend == "chunked"


def test_conversion_repeats_and_graphs_change_nothing(window, monkeypatch):
    state, student = torch.cuda.get_rng_state(), convert(window=window)
    assert student.device.type == "cuda" and torch.cuda.get_rng_state().equal(state)
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cuda.matmul.allow_tf32
    assert all(layer["error_after"] < layer["error_before"] for layer in student.conversion_report["layers"])
    tiny.close(convert(window=window).state_dict(), student.state_dict(), 0)
    with monkeypatch.context() as spilling:
        spilling.setattr(capture, "MOST_ON_DEVICE", 0)
        tiny.close(convert(window=window, output_device="cpu").state_dict(), student.cpu().state_dict(), 0)
    student.cuda()
    monkeypatch.setattr(stepping, "_EAGER_STEPS", 1000)
    tiny.close(convert(window=window).state_dict(), student.state_dict(), 0)


@pytest.mark.parametrize("plan", ["recompute", "skip"])
@pytest.mark.filterwarnings("ignore:The polish is skipped")
def test_conversion_with_little_memory(plan, monkeypatch):
    expected = convert(recipe=RECIPE if plan == "recompute" else Recipe(**vars(RECIPE) | {"polish_steps": 0}))
    monkeypatch.setattr(polish, "memory_plan", lambda *_: plan)
    student, ids = convert(), tiny.tokens(1, 100).cuda()
    assert student.conversion_report["polish"]["memory_plan"] == plan
    assert distance(student(ids).logits, expected(ids).logits) < 0.02


@pytest.mark.parametrize(
    "family", ["granitemoehybrid", "gemma2", "gemma3_text", "phi3", "olmo2", "mixtral", "qwen3_moe"]
)
def test_other_families_convert_and_decode(family, window):
    teacher = families.teacher(family, head_dim=16, hidden_size=64).to("cuda", torch.bfloat16)
    student = HybridGDNForCausalLM.from_teacher(teacher, recipe=RECIPE, window=window, progress=False)
    layers = student.conversion_report["layers"]
    assert sum(layer["error_after"] for layer in layers) < sum(layer["error_before"] for layer in layers)
    assert student.conversion_report["polish"]["steps"] == RECIPE.polish_steps
    student.config.recurrence_backend = "chunked"
    assert generation_error(student.half(), copy.deepcopy(student).float()) < 0.04


@pytest.mark.parametrize("selection", ["ppl", "ga_s2"])
def test_conversion_by_the_papers_recipe(selection):
    student = convert(recipe=Recipe.named("paper", steps=20), calibration=None, selection=selection)
    assert all(layer["error_after"] < layer["error_before"] for layer in student.conversion_report["layers"])

import json

import pytest
import torch
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import Evaluation, evaluate
from hf_hybrid_gdn.evaluation.chat import ChatScores, Reply, is_json, loops
from hf_hybrid_gdn.evaluation.prompts import built_in_chats, read_prompts
from hf_hybrid_gdn.evaluation.replies import replies_page
from tests import tiny

TOKENIZER = tiny.tokenizer()
PROMPTS = ["Hello there", "Give me JSON, please", "A third and rather longer prompt"]


def chat(model, teacher=None, **options):
    usual = {"tokenizer": TOKENIZER, "prompts": PROMPTS, "answer_tokens": 12, "trials": 0, "tokens": 8, "lengths": []}
    return evaluate(model, teacher, progress=False, **usual | options)


def parrot(script):
    """A model that answers every prompt with `script`."""

    def speak(module, args, kwargs, output):
        # In generation, the first call holds the prompt and each later one a token.
        module.said = 0 if kwargs["input_ids"].shape[1] > 1 else module.said + 1
        output.logits[:, -1, ids[module.said % len(ids)]] = 100.0

    ids, model = TOKENIZER(script).input_ids, tiny.teacher(num_hidden_layers=1)
    model.register_forward_hook(speak, with_kwargs=True)
    return model


@torch.no_grad()
def test_kl_and_agreement_equal_direct_calculations_on_the_teachers_answers(model):
    teacher, divergences, same = tiny.teacher(), [], []
    result = chat(model, teacher).chat
    for prompt, reply in zip(PROMPTS, result.replies, strict=True):
        ids = TOKENIZER(f"[user]{prompt}<end>[assistant]", return_tensors="pt").input_ids
        whole, own = (each.generate(ids, max_new_tokens=12, eos_token_id=0) for each in (teacher, model))
        assert [reply.teacher, reply.model] == [
            TOKENIZER.decode(row[0, ids.shape[1] :], skip_special_tokens=True) for row in (whole, own)
        ]
        p, q = (
            torch.distributions.Categorical(logits=each(whole).logits[0, ids.shape[1] - 1 : -1])
            for each in (teacher, model)
        )
        divergences.append(torch.distributions.kl_divergence(p, q))
        same.append(p.mode == q.mode)
    assert result.kl == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-4)
    assert result.agreement == pytest.approx(torch.cat(same).float().mean().item())


def test_a_teacher_against_itself_scores_zero_on_the_built_in_prompts():
    result = chat(tiny.teacher(), tiny.teacher(), prompts=None)
    figures = json.loads(json.dumps(result.to_dict()))
    assert (figures["chat"]["kl"], figures["chat"]["agreement"], figures["chat"]["source"]) == (0, 1, "built-in")
    assert not result.warnings and Evaluation.from_dict(figures) == result


def test_stopping_looping_and_json_are_counted_and_warned_of():
    result = chat(parrot("la "), parrot('{"a": 1}<end>'), prompts=2 * PROMPTS, answer_tokens=40)
    counts = [
        {habit: (r.count, r.trials) for habit, r in each.items()} for each in (result.chat.teacher, result.chat.model)
    ]
    assert counts[0] == {"stops": (6, 6), "loops": (0, 6), "valid_json": (2, 2)}
    assert counts[1] == {"stops": (0, 6), "loops": (6, 6), "valid_json": (0, 2)}
    (warning,) = result.warnings
    assert all(
        part in warning for part in ("Chat has fallen", "that stop: 0%", "that loop: 100%", "JSON", "Convert with")
    )
    assert "Hello there" not in json.dumps(result.to_dict())


def test_what_counts_as_a_loop_and_as_json():
    assert loops([1, 2, *range(10, 20)] + 2 * list(range(10, 20))) and loops(24 * [5])
    assert not any(map(loops, ([], 23 * [5], 2 * list(range(30)), [*(30 * [5]), 6])))
    assert all(map(is_json, (' {"a": [1]}\n', "[1, 2]", 'Here:\n```json\n{"a": 1}\n```\nDone.')))
    assert not any(map(is_json, ("42", "{'a': 1}", '{"a": 1', "The name is Tom.", "[" * 9999)))


def test_the_built_in_set_has_every_kind_and_long_passages():
    chats = built_in_chats()
    prompts, _ = read_prompts(None, TOKENIZER, 100, 10**6)
    assert sum(len(each[0]["content"].split()) > 256 for each in chats) > len(chats) / 2
    assert sum(prompt.asks_for_json for prompt in prompts) >= 10 and sum(len(each) == 3 for each in chats) >= 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One\r\n\r\nTwo\r\n"),
        ("a.csv", "id,Prompt\n1,One\n2,Two\n"),
        ("a.json", '["One", "Two"]'),
        ("a.jsonl", '{"prompt": "One"}\n{"prompt": "Two"}\n'),
        (
            "a.jsonl",
            '{"text": "One"}\n{"messages": [{"role": "user", "content": "Two"}, '
            '{"role": "assistant", "content": "2"}]}',
        ),
    ],
)
def test_prompts_come_from_any_kind_of_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    prompts, _ = read_prompts(tmp_path / name, TOKENIZER, 9, 99)
    assert [TOKENIZER.decode(prompt.ids) for prompt in prompts] == [
        f"[user]{x}<end>[assistant]" for x in ("One", "Two")
    ]


def test_replies_are_text_and_the_most_different_come_first():
    hostile = "```\n<script>x</script> | **b** [a](http://b.c)\n\n    # ![d](e)"
    replies = [
        Reply([{"role": "user", "content": "Same"}], "a b c", "a b c", 0.5),
        Reply([{"role": "user", "content": hostile}], hostile, "Quite another", 0.1),
    ]
    page = MarkdownIt().enable("table").render(replies_page(replies))
    assert page.index("Prompt 2") < page.index("Prompt 1") and page.count("<td>") == 4
    assert page.count("&lt;script&gt;x&lt;/script&gt; | **b** [a](http://b.c)") == 2
    assert not any(tag in page for tag in ("<script", "<a ", "<img", "<strong"))


def test_without_a_template_chat_is_skipped_and_says_so():
    plain = tiny.tokenizer()
    plain.chat_template = None
    result = chat(tiny.hybrid(), tokenizer=plain, prompts=None)
    assert result.to_dict()["chat"] is None and result.notes == ["Chat was skipped: the model has no chat template."]
    assert isinstance(chat(tiny.hybrid()).chat, ChatScores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "no prompts"),
        ({"prompts": "empty.jsonl"}, "no prompts"),
        ({"prompts": "broken.jsonl"}, "not JSON"),
        ({"prompts": ["Fine.", "word " * 200]}, "Prompt 2 has 1,0"),
        ({"prompts": [[{"role": "system", "content": "x"}]]}, "refuses prompt 1.*No system"),
        ({"lengths": ["32K"]}, "context is 512"),
        ({"lengths": ["long"]}, "4096 or 32K"),
    ],
)
def test_bad_input_is_refused_before_any_weights_are_read(teacher_folder, monkeypatch, options, message):
    monkeypatch.chdir(teacher_folder)
    (teacher_folder / "empty.jsonl").write_text("\n")
    (teacher_folder / "broken.jsonl").write_text('{"text": ')
    strict = tiny.tokenizer()
    strict.chat_template = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + strict.chat_template
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    with pytest.raises(ValueError, match=message):
        chat(teacher_folder, tokenizer=strict, **options)

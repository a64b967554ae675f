"""What `hybrid-gdn serve` does with each field of a request, through the `openai` client."""

import itertools
import json
import sys

import openai
import pytest
import torch

from hf_hybrid_gdn.serve.local.prompts import prompt_inputs, response_template
from hf_hybrid_gdn.serve.local.stops import StopStrings
from tests import tiny
from tests.serve.servers import client_of

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = '<think>Look.</think><tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
TEMPLATE = (
    "{% if tools %}Use <tool_call> for {{ tools[0].function.name }}.{% endif %}"
    "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Not that.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.port }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def student():
    """It writes letters, and a tool call only if that token is given a bias."""
    model, tokenizer = tiny.hybrid(window=5, keep_tokens=0.4), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens([CALL])
    letters = tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    model.lm_head.weight.data[[token for token in range(tiny.VOCAB) if token not in letters]] = 0
    model.lm_head.weight.data *= 10
    model.teacher_tokenizer = tokenizer
    return model


@pytest.fixture(scope="module")
def client(student, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    student.save_pretrained(folder / "student")
    with client_of([sys.executable, "-m", "hf_hybrid_gdn.cli", "serve", str(folder / "student")], folder / "log") as it:
        it.name = it.models.list().data[0].id
        yield it


def chat(client, **fields):
    usual = {"model": client.name, "messages": HELLO, "max_tokens": 16, "temperature": 0}
    return client.chat.completions.create(**usual | fields)


def said(client, **fields):
    return chat(client, **fields).choices[0].message.content


@torch.no_grad()
def greedy(student, text, change=lambda logits, answer: None):
    ids, answer = student.teacher_tokenizer(text)["input_ids"], []
    for _ in range(16):
        logits = student(torch.tensor([ids + answer])).logits[0, -1]
        change(logits, answer)
        answer.append(int(logits.argmax()))
    return student.teacher_tokenizer.decode(answer)


def check_stop_strings(client, student):
    full = greedy(student, "[user]Hello<end>[assistant]")
    stop = max((full[i : i + 2] for i in range(10)), key=full.index)
    expected = full[: full.index(stop)]
    whole = chat(client, stop=stop).choices[0]
    assert (whole.message.content, whole.finish_reason) == (expected, "stop")
    chunks = [chunk.choices[0] for chunk in chat(client, stop=[stop, "??"], stream=True)]
    assert "".join(each.delta.content or "" for each in chunks) == expected and chunks[-1].finish_reason == "stop"
    # One that begins in the prompt, or that the answer only begins, ends nothing.
    assert said(client, stop=["]" + full[0], full[-1] + "?"]) == full

    completion = {"model": client.name, "prompt": "[user]Hello<end>[assistant]", "temperature": 0, "max_tokens": 16}
    assert client.completions.create(stop=stop, **completion).choices[0].text == expected
    chunks = client.completions.create(stop=stop, stream=True, **completion)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def check_sampling(client, student):
    favourite = student.teacher_tokenizer.convert_tokens_to_ids("q")

    def penalise(logits, answer):
        logits[favourite] += 5
        for token in set(answer):
            logits[token] -= 2 * answer.count(token) + 1.5

    expected = greedy(student, "[user]Hello<end>[assistant]", penalise)
    assert (
        said(client, frequency_penalty=2, presence_penalty=1.5, logit_bias={favourite: 5}) == expected != said(client)
    )
    first, again, other = (said(client, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert said(client, temperature=2, top_p=0) == said(client, temperature=1e-30) == said(client)
    # With no limit, the answer ends with the context.
    assert chat(client, max_tokens=None, messages=[{"role": "user", "content": "a" * 480}]).usage.total_tokens == 512


def check_tools(client, student):
    calling = {"logit_bias": {student.teacher_tokenizer.convert_tokens_to_ids(CALL): 100}, "max_tokens": 1}
    choice = chat(client, tools=TOOLS, **calling).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "Brest"})
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "Look.",
        "",
        "tool_calls",
    )
    deltas = [chunk.choices[0].delta for chunk in chat(client, tools=TOOLS, stream=True, **calling)]
    assert [each.function.name for delta in deltas for each in delta.tool_calls or []] == ["tide"]

    sent_back = choice.message.model_dump() | {"content": "So."}
    messages = [*HELLO, sent_back, {"role": "tool", "tool_call_id": call.id, "content": "High"}]
    text = "[user]Hello<end>[assistant]So.Brest<end>[tool]High<end>[assistant]"
    assert said(client, tools=TOOLS, messages=messages) == greedy(student, f"Use <tool_call> for tide.{text}")
    assert said(client, tools=TOOLS, messages=messages, tool_choice="none") == greedy(student, text)


def check_responses(client, student):
    asked = {"model": client.name, "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 16}
    expected = greedy(student, "[system]Be brief.<end>[user]Hello<end>[assistant]")
    assert client.responses.create(input="Hello", **asked).output_text == expected
    events = client.responses.create(input=HELLO, stream=True, **asked)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    for field, value in {"previous_response_id": "a", "input": [{"type": "function_call"}]}.items():
        with pytest.raises(openai.BadRequestError, match=field):
            client.responses.create(**asked | {"input": "Hello", field: value})


def check_refusals(client):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    refused = [
        ("n", 2),
        ("logprobs", True),
        ("top_logprobs", 3),
        ("response_format", {"type": "json_object"}),
        ("tool_choice", "required"),
        ("parallel_tool_calls", False),
        ("reasoning_effort", "low"),
        ("generation_config", "{}"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("logit_bias", {"9999": 1}),
        ("stop", [1]),
        ("stop", ""),
        ("temperature", -1),
        ("max_tokens", 0),
        ("max_tokens", 1000),
        ("model", "other"),
        ("messages", "hi"),
        ("messages", []),
        ("messages", [{"role": "user", "content": "no"}]),
        ("messages", [{"role": "user", "content": [picture]}]),
        ("messages", [{"role": "user", "content": "word " * 1_000_000}]),
    ]
    for field, value in refused:
        with pytest.raises(openai.BadRequestError) as caught:
            chat(client, extra_body={field: value})
        assert caught.value.param.split(".")[0] == field
    bodies = {b"[" * 100_000: "recursion limit", b'{"a": "\\ud83d"}': "Invalid JSON", b" " * 17_000_000: "16,000,000"}
    for body, reason in bodies.items():
        with pytest.raises(openai.BadRequestError, match=reason):
            client.post("/chat/completions", content=body, cast_to=object)
    assert said(client, n=1, user="me", logprobs=False, tool_choice="auto", stop=None) == said(client)


@pytest.mark.slow
def test_each_field_is_honoured_or_refused_by_name(client, student):
    """In one test, so that two workers do not each start a server."""
    check_stop_strings(client, student)
    check_sampling(client, student)
    check_tools(client, student)
    check_responses(client, student)
    check_refusals(client)


def test_an_answer_stops_at_the_same_place_in_any_pieces():
    stops = ["abab", "bb", "aaba"]
    for letters, size in itertools.product(itertools.product("ab", repeat=7), (1, 2, 7)):
        text, cutter, sent = "".join(letters), StopStrings(stops), ""
        ends = (end - len(stop) for end in range(8) for stop in stops if text[:end].endswith(stop))
        for start in range(0, 7, size):
            sent += "" if cutter.found else cutter.feed(text[start : start + size])
        assert sent + cutter.flush() == text[: next(ends, None)]


def test_of_a_prompt_far_beyond_the_context_only_the_start_is_tokenised():
    tokenizer, sizes = tiny.tokenizer(), []

    def watched(text, **options):
        sizes.append(len(text))
        return tokenizer(text, **options)

    with pytest.raises(ValueError, match="more than 512 tokens"):
        prompt_inputs(watched, "word " * 1_000_000, 512, "prompt", is_chat=False)
    assert sum(sizes) < 10_000
    tokenizer.add_tokens(["x" * 100])
    assert prompt_inputs(watched, "x" * 50_000, 512, "prompt", is_chat=False)["input_ids"].shape == (1, 500)


def test_answers_are_parsed_as_the_teachers_family_writes_them():
    tokenizer = tiny.tokenizer()
    assert response_template(tokenizer, tiny.teacher().config) is None
    template = response_template(tokenizer, tiny.teacher("qwen3").config)
    assert tokenizer.parse_response(CALL, template, prefix="")["reasoning_content"] == "Look."

"""`hybrid-gdn evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..evaluation import evaluate as evaluate_model
from ..evaluation.tasks import DEFAULT_TASKS, TASKS
from ..utils.outputs import check_free, new_output
from .common import Debug, Device, Dtype, Text, console, errors, reporting_errors
from .flags import TextFlags

# Apart from 1, an error, and 2, a wrong option.
_GATE_FAILED = 3
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def evaluate(
    model: Annotated[str, typer.Argument(help="Hub id or folder of any causal language model.")],
    teacher: Annotated[str | None, typer.Option(help="A model to compare with.")] = None,
    questions: Annotated[
        str | None, typer.Option(help="Your rows with a context, a question and perhaps an answer.")
    ] = None,
    keep_tokens: Annotated[
        str | None, typer.Option(help="Budgets to score a student at, as in 1/2,1/4,1/8.", show_default="its own")
    ] = None,
    max_loss: Annotated[
        str | None, typer.Option(help="As in 2%: name the smallest budget that loses no more, or exit with 3.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write a page with the lost answers in this .html file.")] = None,
    cache_bits: Annotated[int | None, typer.Option(help="4, 8 or 16.", show_default="the student's")] = None,
    window: Annotated[
        int | None, typer.Option(help="Recent tokens seen exactly.", show_default="the student's")
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option(help="Your prompts or chats: file, folder or Hub dataset.", show_default="a built-in set"),
    ] = None,
    replies: Annotated[Path | None, typer.Option(help="Write the answers side by side in this Markdown file.")] = None,
    tasks: Annotated[str, typer.Option(help=f"all, or some of: {', '.join(TASKS)}.")] = ",".join(DEFAULT_TASKS),
    text: Text = None,
    tokens: Annotated[int, typer.Option(help="The most tokens to score.")] = 16384,
    lengths: Annotated[
        str | None, typer.Option(help="Context lengths, as in 4096,32K.", show_default="1024; GPU: also 4096")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Keys per task and length.", show_default="10; GPU: 100")] = None,
    chats: Annotated[
        int | None, typer.Option(help="The most prompts to answer; 0 skips chat.", show_default="200; ours on a CPU: 8")
    ] = None,
    answer_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 192,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write JSON here; - prints it alone.")] = None,
    heat_map: Annotated[Path | None, typer.Option(help="Draw recall in this .png, .svg or .pdf file.")] = None,
    seed: int = 0,
    device: Device = None,
    dtype: Dtype = None,
    *,
    reading: TextFlags,
    debug: Debug = False,
) -> None:
    """Measure MODEL's chat, recall, perplexity and cache size, beside its teacher's."""
    with reporting_errors(debug):
        print_json = str(json_file) == "-"
        outputs = list(filter(None, (None if print_json else json_file, heat_map, replies, report)))
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise ValueError("Two of --json, --heat-map, --replies and --report name one file. Give each its own.")
        for path in outputs:
            check_free(path, folder=False)
        if heat_map is not None and (heat_map.suffix.lower() not in _IMAGE_SUFFIXES or trials == 0):
            raise ValueError(f"--heat-map needs --trials above 0 and a name ending in {', '.join(_IMAGE_SUFFIXES)}.")
        if replies is not None and chats == 0:
            raise ValueError("--replies needs --chats above 0.")
        result = evaluate_model(
            model,
            teacher,
            reading.source(text),
            # `evaluate` checks this source itself, since it knows more names for the column.
            prompts=None if prompts is None else reading.unchecked_source(prompts),
            questions=None if questions is None else reading.unchecked_source(questions),
            keep_tokens=keep_tokens,
            cache_bits=cache_bits,
            window=window,
            max_loss=max_loss,
            tokens=tokens,
            lengths=lengths,
            trials=trials,
            tasks=[task.strip() for task in tasks.split(",") if task.strip()],
            chats=chats,
            answer_tokens=answer_tokens,
            seed=seed,
            device=device,
            dtype=dtype,
        )
        document = json.dumps(result.to_dict(), indent=1)
        if print_json:
            typer.echo(document)
        else:
            console.print(result, soft_wrap=False)
            for each in result.budgets or [result]:
                at = f" at keep_tokens={each.keep_tokens:g}" if result.budgets else ""
                for warning in each.warnings:
                    errors.print(f"Warning{at}: {warning}", style="yellow")
        if json_file is not None and not print_json:
            with new_output(json_file, folder=False) as file:
                file.write_text(document, encoding="utf-8")
        if heat_map is not None:
            with new_output(heat_map, folder=False) as file:
                result.save_heat_map(file)
        if replies is not None and result.chat is None:
            errors.print(f"Warning: {replies} was not written. {' '.join(result.notes)}", style="yellow")
        elif replies is not None:
            result.save_replies(replies)
        if report is not None:
            result.save_report(report)
        if result.gate is not None:
            (errors if print_json else console).print(result.gate.reason)
            raise typer.Exit(0 if result.gate.passed else _GATE_FAILED)

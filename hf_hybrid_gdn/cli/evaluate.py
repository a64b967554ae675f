"""`hybrid-gdn evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..evaluate import evaluate as evaluate_model
from ..outputs import check_free, staged
from .common import Column, Debug, Delimiter, Device, Dtype, Encoding, Text, integers, plain_errors, show, text_source

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def evaluate(
    model: Annotated[str, typer.Argument(help="Hub id or folder of any causal language model.")],
    teacher: Annotated[str | None, typer.Option(help="A model to compare with.")] = None,
    text: Text = None,
    tokens: Annotated[int, typer.Option(help="The most tokens to score.")] = 16384,
    lengths: Annotated[
        str | None, typer.Option(help="Context lengths, as in 1024,4096.", show_default="1024; GPU: also 4096")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Keys per task and length.", show_default="10; GPU: 100")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write JSON here; - prints it alone.")] = None,
    heat_map: Annotated[Path | None, typer.Option(help="Draw recall in this .png, .svg or .pdf file.")] = None,
    seed: int = 0,
    device: Device = None,
    dtype: Dtype = None,
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    debug: Debug = False,
) -> None:
    """Measure MODEL's perplexity, closeness to a teacher, recall and cache size."""
    with plain_errors(debug):
        print_json = str(json_file) == "-"
        for path in filter(None, (None if print_json else json_file, heat_map)):
            check_free(path, folder=False)
        if heat_map is not None and (heat_map.suffix.lower() not in _IMAGE_SUFFIXES or trials == 0):
            raise ValueError(f"--heat-map needs --trials above 0 and a name ending in {', '.join(_IMAGE_SUFFIXES)}.")
        sizes = None if lengths is None else integers(lengths, "--lengths")
        source = text_source(text, column, encoding, delimiter)
        result = evaluate_model(
            model, teacher, source, tokens=tokens, lengths=sizes, trials=trials, seed=seed, device=device, dtype=dtype
        )
        document = json.dumps(result.to_dict(), indent=1)
        if print_json:
            typer.echo(document)
        else:
            show(result)
        if json_file is not None and not print_json:
            with staged(json_file, folder=False) as file:
                file.write_text(document, encoding="utf-8")
        if heat_map is not None:
            with staged(heat_map, folder=False) as file:
                result.save_heat_map(file)

"""Groups of flags that several commands take. Those that most users need have no panel, and so come first."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, cast

import typer

from ..convert.options import INITS, SELECTIONS
from ..convert.recipe import Recipe, recipe_name
from ..data.sources import TextSource, check_has_text
from ..model.layers.hooks import Keywords
from ..model.options import parse_share
from .common import FILES, HUB, MORE, Dtype, Overwrite, Private, integers

_ABLATIONS = "Ablations"
Teacher = Annotated[str, typer.Argument(help="Hub id or folder of a decoder-only Transformer.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer knows no groups. A parameter of `command` that is a dataclass becomes one flag for each field."""
    groups = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = cast(type, parameter.annotation)
            flags += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def gather(**given: object) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    vars(gather)["__signature__"] = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    gather.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return gather


@dataclass(frozen=True)
class TextFlags:
    column: Annotated[
        str | None, typer.Option(help="The column with the text or the messages.", rich_help_panel=FILES)
    ] = None
    encoding: Annotated[
        str | None, typer.Option(help="For files that are not Unicode: cp1252.", rich_help_panel=FILES)
    ] = None
    delimiter: Annotated[str | None, typer.Option(help="What parts a table's cells.", rich_help_panel=FILES)] = None

    def unchecked_source(self, name: str, token: str | None = None) -> TextSource:
        delimiter = "\t" if self.delimiter == r"\t" else self.delimiter
        return TextSource(name, self.column, self.encoding, delimiter, token)

    def source(self, name: str | None, token: str | None = None) -> TextSource | None:
        if name is None:
            return None
        check_has_text(source := self.unchecked_source(name, token))
        return source


@dataclass(frozen=True)
class PushFlags:
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Then upload to the Hub.", rich_help_panel=HUB)] = (
        None
    )
    private: Private = False
    overwrite: Overwrite = False


@dataclass(frozen=True)
class ConversionFlags:
    keep_tokens: Annotated[
        str | None,
        typer.Option(help="The share of the old tokens that stay in the cache: 1/16 to 1.", show_default="1/4"),
    ] = None
    cache_bits: Annotated[int | None, typer.Option(help="4, 8, or 16 for no rounding.", show_default="4")] = None
    window: Annotated[
        int | None, typer.Option(help="Recent tokens that are attended to exactly.", show_default="256")
    ] = None
    keep_heads: Annotated[
        str | None,
        typer.Option(help="Keep whole heads instead: 1/8, 0.125, 12.5%, or 7:2,8:0.", rich_help_panel=MORE),
    ] = None
    keep: Annotated[
        str | None,
        typer.Option(
            help="Keep whole layers, and make the others pure GDN, which can be exported: 1/4, 25%, 0,16 or 3,.",
            rich_help_panel=MORE,
        ),
    ] = None
    calibration: Annotated[
        str | None,
        typer.Option(help="Your text: file, folder, glob or Hub dataset.", show_default="the teacher writes it"),
    ] = None
    recipe: Annotated[str, typer.Option(help="quick, standard or paper. auto is standard on a GPU.")] = "auto"
    dtype: Dtype = None
    steps: Annotated[
        int | None, typer.Option(help="Alignment steps per layer.", show_default="the recipe's", rich_help_panel=MORE)
    ] = None
    polish_steps: Annotated[
        int | None, typer.Option(help="End-to-end steps.", show_default="the recipe's", rich_help_panel=MORE)
    ] = None
    max_memory: Annotated[
        str | None, typer.Option(help="The most to use of each GPU, as in 16GB.", rich_help_panel=MORE)
    ] = None
    device_map: Annotated[
        str | None, typer.Option(help="auto lets the other GPUs hold what does not fit.", rich_help_panel=MORE)
    ] = None
    seed: Annotated[int, typer.Option(help="The same seed gives the same student.", rich_help_panel=MORE)] = 0
    tokenizer: Annotated[
        str | None, typer.Option(help="Hub id or folder.", show_default="the teacher's", rich_help_panel=MORE)
    ] = None
    revision: Annotated[str | None, typer.Option(help="The teacher's branch, tag or commit.", rich_help_panel=HUB)] = (
        None
    )
    init: Annotated[str, typer.Option(help=", ".join(INITS) + ".", rich_help_panel=_ABLATIONS)] = "taylor"
    selection: Annotated[str, typer.Option(help=", ".join(SELECTIONS) + ".", rich_help_panel=_ABLATIONS)] = "kl"
    readout: Annotated[
        str, typer.Option(help="plain, or orthogonal to read states through Newton-Schulz.", rich_help_panel=_ABLATIONS)
    ] = "plain"

    def arguments(self, reading: TextFlags, device_type: str) -> Keywords:
        """For `from_teacher` and `plan`."""
        arguments = dataclasses.asdict(self)
        arguments["calibration"] = reading.source(self.calibration)
        if self.keep is not None and parse_share(self.keep) is None:
            arguments["keep"] = integers(self.keep, "--keep, unless it is a share such as 0.25,")
        if self.keep_heads is not None and ":" in self.keep_heads:
            pairs = [pair.replace(":", ",") for pair in self.keep_heads.split(",") if pair.strip()]
            arguments["keep_heads"] = [integers(pair, "Each layer:head of --keep-heads") for pair in pairs]
        steps = {name: count for name in ("steps", "polish_steps") if (count := arguments.pop(name)) is not None}
        arguments["recipe"] = Recipe.named(recipe_name(self.recipe, device_type), **steps)
        return arguments

"""The stages of a conversion: who computes each, what is kept of it, and what it adds to the report."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ..capacity import out_of_memory_advice
from ..data.repeats import span_alphabets
from ..model.modeling_hybrid_gdn import make_mixer
from .calibration import Calibration, write_calibration
from .layers import ConvertedLayer, convert_layers, seeded
from .polish import polish, polish_plan
from .ranks import Ranks
from .recipe import Recipe
from .select import score_layers
from .teacher import Teacher, hybrid_config
from .workspace import Piece, Workspace

TEXT, _PLANTING, _PROBES, _POLISH = range(-4, 0)
# fla's kernels take longer to tune themselves than a small conversion takes in all.
_BACKEND = "chunked"
_LESS_MEMORY = {
    "sampling": "The whole teacher must be on the device to write text. Give your own as `calibration`.",
    "alignment": "Lower the recipe's `batch_size`, `sequence_length` or `tokens`, or use recipe='quick'.",
    "selection": "Lower the recipe's `held_out_tokens`, use recipe='quick', or give `keep` as a list of layers.",
    "polish": "Lower the recipe's `polish_length` or `polish_batch_size`, or set `polish_steps` to 0.",
}


class Stages:
    """The state that the stages share, and the report that they fill in."""

    def __init__(
        self,
        init: str,
        recipe: Recipe,
        window: int | None,
        seed: int,
        ranks: Ranks,
        progress: bool,
        readout: str = "plain",
    ) -> None:
        self.init, self.recipe, self.window, self.seed, self.ranks = init, recipe, window, seed, ranks
        self.progress, self.workspace = progress and ranks.rank == 0, Workspace()
        self.layers: dict[int, ConvertedLayer] = {}
        self.readout, self.rounded = readout, False
        self.settings = {
            "init": init,
            "recipe": dataclasses.asdict(recipe),
            "window": window,
            "seed": seed,
            "readout": readout,
        }
        self.report: dict[str, Any] = self.settings | {
            "backend": _BACKEND,
            "ranks": ranks.size,
            "seconds": {},
        }

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.report["seconds"][stage] = self.report["seconds"].get(stage, 0) + time.perf_counter() - start

    @contextlib.contextmanager
    def _stage(self, stage: str, title: str, total: int) -> Iterator[Any]:
        bar = tqdm(desc=title, total=total, disable=not self.progress)
        with self.timed(stage), out_of_memory_advice(f"the {stage}", _LESS_MEMORY[stage]), bar:
            yield bar.update

    def sample(self, teacher: Teacher, tokenizer: Any) -> Calibration:
        def compute() -> Piece:
            text = write_calibration(teacher, tokenizer, self.recipe, seeded(self.seed, TEXT), self.progress)
            return Piece({"ids": text.plain}, text.held_out)

        with self.timed("sampling"), out_of_memory_advice("the sampling", _LESS_MEMORY["sampling"]):
            tensors, held_out = self.workspace.once("text", compute, self.ranks)
        alphabets = span_alphabets(tensors["ids"], teacher.config.vocab_size, tokenizer)
        return Calibration(tensors["ids"], held_out, self.recipe.repeats, alphabets)

    def round_early_if_final(self, teacher: Teacher, text: Calibration, converted: int, dtype: torch.dtype) -> None:
        """Have aligned layers held in the student's precision, which halves their memory, if no polish will follow."""
        with torch.device("meta"):
            mixer = make_mixer(hybrid_config(teacher.source_config, [], window=self.window), 0)
        mixers = dict.fromkeys(range(converted), mixer)
        final = not self.recipe.polish_steps or polish_plan(teacher, mixers, text, self.recipe) == "skip"
        self.rounded = final and dtype == teacher.dtype

    def _held(self, piece: Piece | None, dtype: torch.dtype) -> Piece | None:
        if piece is None or not self.rounded:
            return piece
        tensors = {name: x if name.startswith("decay_bias.") else x.to(dtype) for name, x in piece.tensors.items()}
        return Piece(tensors, piece.facts)

    def align(self, teacher: Teacher, text: Calibration, indices: Sequence[int]) -> None:
        recipe, generator, steps = self.recipe, seeded(self.seed, _PLANTING), max(self.recipe.steps, 1)
        rows = text.planted(text.plain[: text.held_out + max(recipe.steps, 4) * recipe.batch_size], generator)
        config = hybrid_config(
            teacher.source_config, [], window=self.window, readout=self.readout, recurrence_backend=_BACKEND
        )
        pieces = {i: self._held(self.workspace.load(f"layer-{i}"), teacher.dtype) for i in self.ranks.share_of(indices)}
        missing = [i for i, piece in pieces.items() if piece is None]
        with self._stage("alignment", "Aligning layers", len(pieces) * steps) as progress:
            progress((len(pieces) - len(missing)) * steps)
            for i, layer in convert_layers(
                teacher, config, missing, rows, text.held_out, self.init, recipe, self.seed, progress
            ):
                self.workspace.save(f"layer-{i}", layer.piece())
                pieces[i] = self._held(layer.piece(), teacher.dtype)
                del layer
            for owner, i in enumerate(indices):
                self.layers[i] = ConvertedLayer.of(config, i, self.ranks.broadcast(pieces.get(i), owner))
        self.report["resumed_layers"] = sorted(set(pieces) - set(missing))

    def rank(self, teacher: Teacher, text: Calibration, policy: str) -> list[float]:
        count, context = teacher.config.num_hidden_layers, teacher.config.max_position_embeddings
        if policy != "ppl":
            self.align(teacher, text, range(count))

        def compute() -> Piece:
            ids = text.recall_text(context, seeded(self.seed, _PROBES)) if policy == "kl" else text.probe_text(context)
            mixers = {i: layer.mixer for i, layer in self.layers.items()}
            with self._stage("selection", "Ranking layers", count) as progress:
                return Piece({}, score_layers(policy, teacher, mixers, ids, progress))

        return self.workspace.once(f"scores-{policy}", compute, self.ranks).facts

    def fit(self, teacher: Teacher, text: Calibration, kept: list[int]) -> None:
        converted = [i for i in range(teacher.config.num_hidden_layers) if i not in kept]
        if not self.layers:
            self.align(teacher, text, converted)
        if self.recipe.polish_steps:
            self._polish(teacher, text, converted)
        if diverged := [i for i in converted if self.layers[i].report["diverged"]]:
            warnings.warn(
                f"Layers {diverged} diverged or did not improve, and fell back to their best held-out state. "
                "Give the recipe more steps or lower rates.",
                stacklevel=4,
            )

    def _polish(self, teacher: Teacher, text: Calibration, converted: list[int]) -> None:
        mixers, rates = {i: self.layers[i].mixer for i in converted}, {i: self.layers[i].rates for i in converted}
        report = None
        with self._stage("polish", "Polishing", self.recipe.polish_steps) as progress:
            if self.ranks.rank == 0:
                report = polish(teacher, mixers, rates, text, self.recipe, seeded(self.seed, _POLISH), progress)
            self.report["polish"] = self.ranks.broadcast(report)
            for mixer in mixers.values():
                mixer.load_state_dict(self.ranks.broadcast(mixer.state_dict()))

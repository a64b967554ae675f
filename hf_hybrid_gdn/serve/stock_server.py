"""Transformers' own server, with a loader that knows students. It needs the `serve` extra."""

import socket

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from ..utils.loading import load_merged_student
from ..utils.templates import Tokenizer


class StudentLoader(ModelLoader):
    """The stock loader finds only Transformers' own architectures. The server sends it to the model's process."""

    def __init__(self, name: str, student: PreTrainedModel, stock: ModelLoader) -> None:
        self.__dict__.update(vars(stock))
        self.name = name
        self.configs = student.config, student.generation_config
        self.tokenizer = student.teacher_tokenizer

    def load_config(self, model_id: str) -> tuple[PreTrainedConfig, GenerationConfig]:
        return self.configs

    def load_processor(self, model_id: str) -> Tokenizer:
        return self.tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: object = None) -> tuple[PreTrainedModel, Tokenizer]:
        return load_merged_student(self.name, dtype=self.dtype).to(self.device).eval(), self.tokenizer


class StudentServer(Serve):
    """Serves the model `name` on `listener`, from the moment that it is made until it is interrupted."""

    loader: ModelLoader

    def __init__(self, name: str, listener: socket.socket, device: str, dtype: str) -> None:
        self.name = name
        self.listener = listener
        # Continuous batching refuses recurrent layers.
        super().__init__(force_model=name, device=device, dtype=dtype, continuous_batching=False)

    def run(self) -> None:
        # Loaded here too, where an error reaches the user as one message and not as another process's traceback.
        self.loader = StudentLoader(self.name, load_merged_student(self.name), self.loader)
        if self.loader.tokenizer is None:
            raise ValueError(f"{self.name} has no tokenizer. Save its teacher's there, with tokenizer.save_pretrained.")
        host, port = self.listener.getsockname()[:2]
        # Given a socket, the server does not say where it is.
        print(f"Listening on http://{host}:{port}/v1 for the model {self.name!r}.", flush=True)
        super().run(self.listener)

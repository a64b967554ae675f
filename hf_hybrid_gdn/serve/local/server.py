"""Transformers' own server, with a loader that knows students. It needs the `serve` extra."""

import socket

import uvicorn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader, ModelManager

from ...utils.loading import load_merged_student
from ...utils.templates import Tokenizer
from .prompts import response_template
from .routes import build_app


class StudentLoader(ModelLoader):
    """The stock loader finds only Transformers' own architectures. The server sends it to the model's process."""

    def __init__(self, name: str, stock: ModelLoader) -> None:
        self.__dict__.update(vars(stock))
        self.name = name
        # Loaded here too, where an error reaches the user as one message and not as another process's traceback.
        student = load_merged_student(name)
        self.configs = student.config, student.generation_config
        self.tokenizer = student.teacher_tokenizer
        if self.tokenizer is None:
            raise ValueError(f"{name} has no tokenizer. Save its teacher's there, with tokenizer.save_pretrained.")
        self.tokenizer.response_template = response_template(self.tokenizer, student.config.teacher_config)

    def load_config(self, model_id: str) -> tuple[PreTrainedConfig, GenerationConfig]:
        return self.configs

    def load_processor(self, model_id: str) -> Tokenizer:
        return self.tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: object = None) -> tuple[PreTrainedModel, Tokenizer]:
        return load_merged_student(self.name, dtype=self.dtype).to(self.device).eval(), self.tokenizer


class StudentServer(Serve):
    """Serves the model `name` on `listener`, from the moment that it is made until it is interrupted."""

    def __init__(self, name: str, listener: socket.socket, device: str, dtype: str) -> None:
        self.name = name
        self.listener = listener
        # Continuous batching refuses recurrent layers.
        super().__init__(force_model=name, device=device, dtype=dtype, continuous_batching=False)

    def run(self) -> None:
        models = ModelManager(StudentLoader(self.name, self.loader), self.generation_state, force_model=self.name)

        async def stop_if_the_model_died() -> None:
            server.should_exit |= models.is_dead

        app = build_app(models, self.generation_state)
        server = uvicorn.Server(uvicorn.Config(app, callback_notify=stop_if_the_model_died, timeout_notify=5))
        host, port = self.listener.getsockname()[:2]
        # Given a socket, the server does not say where it is.
        print(f"Listening on http://{host}:{port}/v1 for the model {self.name!r}.", flush=True)
        server.run(sockets=[self.listener])
        if models.is_dead:
            raise OSError("The model's process died, perhaps for lack of memory. Start the server again.")

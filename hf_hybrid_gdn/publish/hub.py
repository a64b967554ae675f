"""Uploads a student to the Hugging Face Hub, in one commit."""

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import LocalTokenNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..data.overlap import INLINE_KEY, NAME_KEY
from ..model import HybridGDNForCausalLM
from ..model.checkpoint.files import REPORT_NAME
from ..model.checkpoint.memory_only import MEMORY_NAME
from .card import CARD_NAME, for_repository, is_ours, read_card

_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|memory\.safetensors")
Token = str | bool | None


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except LocalTokenNotFoundError:
        raise PermissionError(f"Cannot {action}: you are not logged in to the Hub. {_LOG_IN}") from None
    except HTTPError as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise PermissionError(f"Cannot {action}: the Hub refused your token. {_LOG_IN}") from error
        raise OSError(f"Cannot {action}: {' '.join(str(error).split())} Check the connection.") from error


def _remote_files(api: HfApi, repo_id: str, revision: str | None = None) -> list[str]:
    try:
        return api.list_repo_files(repo_id, revision=revision)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return []


def _check_may_create(repo_id: str, user: dict) -> None:
    """The client can tell only by creating it, and a repository that is left behind would ignore a later --private."""
    owners = [user["name"], *(org["name"] for org in user.get("orgs", []))]
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError(f"Cannot push to {repo_id}: your token may only read. {_LOG_IN}")
    if repo_id.split("/")[0].lower() not in map(str.lower, owners):
        raise PermissionError(f"Cannot push to {repo_id}: you may write only under {', '.join(owners)}.")


def check_destination(repo_id: str, token: Token = None, overwrite: bool = False) -> str:
    """Refuse, without creating anything, a repository that a push would fail on. Returns its full name."""
    validate_repo_id(repo_id)
    api = HfApi(token=token)
    with _explained(f"push to {repo_id}"):
        user = api.whoami()
        repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        try:
            api.auth_check(repo_id, write=True)
        except RepositoryNotFoundError:
            _check_may_create(repo_id, user)
        taken = any(map(_WEIGHTS.fullmatch, _remote_files(api, repo_id)))
    if taken and not overwrite:
        raise FileExistsError(f"{repo_id} already holds a model. Choose another name, or pass --overwrite.")
    return repo_id


def _public_config(path: Path) -> bytes:
    """The configuration without the path of a local teacher."""
    config = json.loads(path.read_text(encoding="utf-8"))
    if Path(config.get("teacher_name_or_path") or "").is_absolute():
        config["teacher_name_or_path"] = None
    return (json.dumps(config, indent=2) + "\n").encode()


def _public_report(path: Path) -> bytes:
    """The report with nothing by which the calibration text could be recognised."""
    report = json.loads(path.read_text(encoding="utf-8"))
    for key in (NAME_KEY, INLINE_KEY):
        report.get("calibration", {}).pop(key, None)
    return json.dumps(report, indent=1).encode()


def upload(
    folder: Path,
    repo_id: str,
    *,
    token: Token = None,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    tags: Sequence[str] | str | None = None,
    overwrite: bool = False,
) -> CommitInfo:
    """Upload a saved student or an export. A card that was edited on the Hub is replaced only with `overwrite`."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give the folder of a saved student.")
    config = _public_config(folder / "config.json")
    if (folder / MEMORY_NAME).exists() and not json.loads(config).get("teacher_name_or_path"):
        raise ValueError(
            "This is only a memory, and its teacher is a local folder that others cannot load. "
            "Push the whole student, or convert a teacher from the Hub."
        )
    paths = [*folder.glob("[!.]*"), *folder.glob("additional_chat_templates/*")]
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(paths)
        if path.is_file() and path.suffix not in (".bin", ".pt", ".pth")  # Trainer's pickles
    }
    files["config.json"] = config
    if REPORT_NAME in files:
        files[REPORT_NAME] = _public_report(folder / REPORT_NAME)
    api = HfApi(token=token)
    with _explained(f"push to {repo_id}"):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision is not None and not revision.startswith("refs/pr") and not create_pr:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        remote = _remote_files(api, repo_id, revision)
        if CARD_NAME in files:
            card = read_card(folder / CARD_NAME)
            if CARD_NAME in remote and is_ours(card) and not overwrite:
                theirs = read_card(api.hf_hub_download(repo_id, CARD_NAME, revision=revision))
                if not is_ours(theirs) and ModelCard(theirs, ignore_metadata_errors=True).text.strip():
                    warnings.warn(f"The card of {repo_id} was edited, so it is kept. Check its figures.", stacklevel=4)
                    card = theirs
            files[CARD_NAME] = for_repository(card, repo_id, [tags] if isinstance(tags, str) else tags or []).encode()
        # Shards of an earlier upload would be loaded in place of these, or beside them.
        stale = [CommitOperationDelete(name) for name in remote if _WEIGHTS.fullmatch(name) and name not in files]
        return api.create_commit(
            repo_id,
            [*stale, *(CommitOperationAdd(name, data) for name, data in files.items())],
            commit_message=commit_message or "Upload a Gated DeltaNet hybrid",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


def push_model(
    model: HybridGDNForCausalLM, repo_id: str, max_shard_size: int | str, memory_only: bool | None, **options: Any
) -> CommitInfo:
    validate_repo_id(repo_id)
    with _explained(f"push to {repo_id}"):
        HfApi(token=options.get("token")).whoami()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(
            folder, max_shard_size=max_shard_size, memory_only=memory_only, token=options.get("token")
        )
        return upload(Path(folder), repo_id, **options)

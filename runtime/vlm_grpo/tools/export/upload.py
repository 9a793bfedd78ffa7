"""Uploads a finished export to the Hugging Face Hub, or to the server that HF_ENDPOINT names. No torch."""

import glob
import os
import shlex
from pathlib import Path

from vlm_grpo.core.findings import InputError, RunError, describe
from vlm_grpo.tools.export.destination import LIST_FILE, read_list


def require_repository_name(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError("bad-value", f"--upload: {describe(error, 250)}", "Write it as owner/name.") from error


def upload(folder: str, repository: str, public: bool) -> str:
    """Return the repository's URL. The token comes from `hf auth login` or HF_TOKEN."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    # The folder may also hold the user's own files.
    names = [*read_list(Path(folder)), LIST_FILE]
    ours = [glob.escape(name) + "/*" * Path(folder, name).is_dir() for name in names]
    included = [word for pattern in ours for word in ("--include", pattern)]
    upload_command = shlex.join(
        ["hf", "upload", repository, folder, *([] if public else ["--private"]), *included]
    )
    try:
        url = api.create_repo(repository, private=not public, exist_ok=True)
        # `private=True` does not change a repository that already exists.
        if not public and not api.model_info(url.repo_id).private:
            message = f"{url.repo_id} exists and is public, so nothing was uploaded. The export is complete."
            fix = (
                f"Make the repository private, or accept that the model will be public. Then run: {upload_command}"
            )
            raise InputError("upload-public", message, fix)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            allow_patterns=ours,
            commit_message="Upload a vlm-grpo export",
        )
    except InputError:
        raise
    except Exception as error:  # the error types depend on the version of huggingface_hub
        message = f"The export is complete, but its upload failed ({describe(error, 300)})."
        raise RunError("upload-failed", message, f"Check `hf auth whoami`, then run: {upload_command}") from error
    return str(url)

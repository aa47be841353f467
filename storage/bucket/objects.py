"""The objects under one run's prefix. Every failure of the store comes out as a `BucketError`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import obstore
from obstore import exceptions
from obstore.store import from_url

from episweep.storage.files import BucketError, MissingObject, StoreError

# Without one of these variables, the library would ask the cloud's metadata address for keys.
_CREDENTIALS = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE"),
    "gs": ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"),
}
_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|TOKEN|SECRET)")


class Listed(NamedTuple):
    """One object. `written_at` is by the store's clock."""

    key: str
    size: int
    written_at: float


class AccessRefused(BucketError):
    """The request is not allowed, so repeating it would not help."""


class Objects:
    """A request is tried for a few seconds. Keys are relative to the prefix of `url`."""

    def __init__(self, url: str) -> None:
        self.url, scheme = url, url.partition(":")[0]
        if scheme not in _CREDENTIALS:
            raise StoreError(f"{url} is no place for a run. Give a folder, or a bucket as s3://BUCKET/PREFIX.")
        _check_credentials(url, scheme)
        # The library refuses plain HTTP, but a user who names such an address means it.
        is_plain = any(v.startswith("http://") for k, v in os.environ.items() if k.startswith("AWS_ENDPOINT"))
        with self._asking():
            self._store = from_url(
                url,
                client_options={"allow_http": is_plain, "read_timeout": "20s", "timeout": "1h"},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
            )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            raise MissingObject(self._explained(error)) from None
        except (
            exceptions.PermissionDeniedError,
            exceptions.UnauthenticatedError,
            exceptions.InvalidPathError,
        ) as error:
            raise AccessRefused(self._explained(error)) from None
        except (exceptions.BaseError, ValueError, NotImplementedError) as error:
            raise BucketError(self._explained(error)) from None

    def _explained(self, error: Exception) -> str:
        text = " ".join(str(error).partition("\n\nDebug source")[0].split())
        for name, value in os.environ.items():
            text = text.replace(value, "[key]") if _SECRET.match(name) and len(value) >= 8 else text
        return f"Cannot use {self.url}: {text[:500].rstrip('.')}"

    def create(self, key: str, content: bytes) -> bool:
        """Write an object unless it exists. Gives whether it did."""
        with self._asking():
            try:
                obstore.put(self._store, key, content, mode="create", use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def put(self, key: str, content: bytes | Path) -> None:
        with self._asking():
            obstore.put(self._store, key, content)

    def get(self, key: str) -> bytes:
        with self._asking():
            return bytes(obstore.get(self._store, key).bytes())

    def get_range(self, key: str, start: int, end: int) -> bytes:
        with self._asking():
            return bytes(obstore.get_range(self._store, key, start=start, end=end))

    def download(self, key: str, path: Path) -> None:
        with path.open("wb") as file, self._asking():
            file.writelines(obstore.get(self._store, key).stream())

    def written_at(self, key: str) -> float:
        with self._asking():
            return obstore.head(self._store, key)["last_modified"].timestamp()

    def below(self, folder: str | None) -> list[Listed]:
        """All objects below a folder, in the order of their keys."""
        with self._asking():
            found = obstore.list(self._store, folder).collect()
        return sorted(Listed(each["path"], each["size"], each["last_modified"].timestamp()) for each in found)

    def names_at_top(self) -> set[str]:
        with self._asking():
            found = obstore.list_with_delimiter(self._store)
        return {*found["common_prefixes"], *(each["path"] for each in found["objects"])}

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._asking():
                obstore.delete(self._store, list(keys))


def _check_credentials(url: str, scheme: str) -> None:
    is_given = any(name.startswith(_CREDENTIALS[scheme]) and value for name, value in os.environ.items())
    if scheme != "s3" and not is_given:
        raise StoreError(f"{url} needs credentials. Set {_CREDENTIALS[scheme][0]}.")
    if not is_given and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        raise StoreError(
            f"{url} needs keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a profile, first run: "
            'eval "$(aws configure export-credentials --format env)". '
            "To use this machine's own role, set AWS_EC2_METADATA_DISABLED=false."
        )

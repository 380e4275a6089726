"""Reading a file's Content Credentials (C2PA) without network access."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from avdetect.inference.results import Credentials, CredentialState

OFFLINE_SETTINGS = {
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
    "core": {"allowed_network_hosts": []},
}
# The IPTC digital source types of media that is fully or partly computer-generated.
GENERATED_TYPES = {
    "trainedAlgorithmicMedia",
    "compositeWithTrainedAlgorithmicMedia",
    "compositedWithTrainedAlgorithmicMedia",
    "compositeSynthetic",
    "algorithmicMedia",
    "trainedAlgorithmicData",
    "virtualRecording",
}
# The native library formats errors as "ErrorType: message". c2pa-python has no exception class for the type "Remote",
# and raises the base C2paError for it: `C2paError.RemoteManifest` belongs to a different type.
REMOTE_ERROR_PREFIX = "Remote:"
UNTRUSTED_SIGNER_CODE = "signingCredential.untrusted"  # reported for every signer, because no trust list is loaded
TAMPERED_CODE_SUFFIXES = (".mismatch", ".missing")
MAX_STRING_LENGTH = 200
MAX_LIST_LENGTH = 20


def read_credentials(path: Path) -> Iterator[Credentials]:
    """Yield the credentials of the file at `path`, if it has any. Worker processes run only generators."""
    import c2pa

    try:
        with (
            path.open("rb") as file,
            c2pa.Context.from_dict(OFFLINE_SETTINGS) as context,
            c2pa.Reader(file, context=context) as reader,
        ):
            manifest_store = json.loads(reader.json())
    except (c2pa.C2paError.ManifestNotFound, c2pa.C2paError.NotSupported, OSError):
        return
    except c2pa.C2paError as error:
        if str(error).startswith(REMOTE_ERROR_PREFIX):
            yield Credentials("remote")
        else:
            yield Credentials("unreadable", problems=_limit_strings([str(error)]))
        return
    yield _parse_manifest_store(manifest_store)


def _parse_manifest_store(manifest_store: dict[str, Any]) -> Credentials:
    """Read the signer and the actions from the active manifest, and the source types from every manifest."""
    manifests = manifest_store.get("manifests", {})
    active_manifest = manifests.get(manifest_store.get("active_manifest"), {})
    signature = active_manifest.get("signature_info", {})
    source_types = [url.rstrip("/").rpartition("/")[2] for url in _find_strings(manifests, "digitalsourcetype")]
    tool_names = [tool.get("name") for tool in active_manifest.get("claim_generator_info", [])]
    failure_codes = [status.get("code", "") for status in manifest_store.get("validation_status", [])]
    state: CredentialState
    if manifest_store.get("validation_state") in ("Valid", "Trusted"):
        state = "intact"
    elif any(code.endswith(TAMPERED_CODE_SUFFIXES) for code in failure_codes):
        state = "tampered"
    else:
        state = "invalid"
    return Credentials(
        state,
        generated=not GENERATED_TYPES.isdisjoint(source_types),
        signer=_get_first_string([signature.get("issuer"), signature.get("common_name")]),
        tool=_get_first_string([*tool_names, active_manifest.get("claim_generator")]),
        signed_at=_get_first_string([signature.get("time")]),
        actions=_limit_strings(_find_strings(active_manifest.get("assertions"), "action")),
        source_types=_limit_strings(source_types),
        problems=_limit_strings(code for code in failure_codes if code != UNTRUSTED_SIGNER_CODE),
    )


def _find_strings(tree: Any, key_name: str) -> Iterator[str]:
    """Yield the string values of `key_name` at any depth of `tree`, ignoring each key's case and namespace."""
    if isinstance(tree, list):
        for item in tree:
            yield from _find_strings(item, key_name)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if isinstance(value, str) and key.rpartition(":")[2].lower() == key_name:
                yield value
            yield from _find_strings(value, key_name)


def _limit_strings(values: Iterable[Any]) -> list[str]:
    """Return the distinct non-empty strings in `values`, within `MAX_STRING_LENGTH` and `MAX_LIST_LENGTH`."""
    strings = [value[:MAX_STRING_LENGTH] for value in values if value and isinstance(value, str)]
    return list(dict.fromkeys(strings))[:MAX_LIST_LENGTH]


def _get_first_string(values: Iterable[Any]) -> str | None:
    return next(iter(_limit_strings(values)), None)

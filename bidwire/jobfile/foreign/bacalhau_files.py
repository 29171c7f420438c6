"""Translates a Bacalhau job's input sources, result paths and publisher."""

import binascii
import posixpath
import re
from typing import Any
from urllib.parse import unquote

from bidwire.jobfile.foreign.unsupported import Unsupported, mount_text, refusal, required
from bidwire.manifests.field import Field
from bidwire_shared.model.units import quoted

# An input in job-file form, or a mount.
Source = dict[str, str] | str

S3_KEYS = "Bucket Key ChecksumSHA256 Endpoint Filter Partition"
_AWS = re.compile(r"(?:https://)?s3[\w.-]*\.amazonaws\.com/?")


def source_of(item: Field, is_module: bool, unsupported: Unsupported, default_target: str = "") -> Source:
    unsupported.sift(item, "Source Target", "Alias Name")
    source = unsupported.sift(item["Source"], "Type Params")
    target = item["Target"].text() or default_target or required(item["Target"])
    return read_source(source["Type"], source["Params"], target, is_module, unsupported)


def read_source(
    kind: Field, params: Field, target: str, is_module: bool, unsupported: Unsupported, more: str = ""
) -> Source:
    """`more` names the keys of `params` that the caller has read."""
    match required(kind).lower():
        case "urldownload" | "url":
            address = required(unsupported.sift(params, f"URL {more}", "Path")["URL"])
            name = unquote(address.partition("#")[0].partition("?")[0].split("/", 3)[-1].rpartition("/")[2])
            path = posixpath.join(target, name)
            if posixpath.splitext(target)[1] and not is_module:
                unsupported.change(
                    params["URL"], f"as in Bacalhau, the target is a folder: the file is {quoted(path, 200)}"
                )
            return {"source": address, "target": path}
        case "s3":
            refused = {"VersionID": "an input is the newest version, so pin it with ChecksumSHA256"}
            return _s3_input(
                unsupported.sift(params, f"{S3_KEYS} {more}", "Region", refused), target, unsupported
            )
        case "local" | "localdirectory":
            path = required(unsupported.sift(params, f"SourcePath ReadWrite {more}")["SourcePath"])
            if not is_module:
                return mount_text(
                    params["SourcePath"], path, posixpath.join("/", target), not params["ReadWrite"].flag()
                )
            if params["ReadWrite"].flag():
                raise refusal(
                    params["ReadWrite"], "a module gets its own copy, so name what it writes in ResultPaths"
                )
            return {"source": f"file://{path}", "target": target}
        case "inline":
            address = required(unsupported.sift(params, f"URL {more}")["URL"])
            if not address.startswith("data:") or address.startswith("data:application/gzip"):
                raise refusal(params["URL"], "give one file as data:..., or send a folder with --upload")
            return {"source": address, "target": target}
    raise refusal(kind, "inputs are of the types urlDownload, s3, local and inline")


def with_sources(sources: list[Source]) -> dict[str, Any]:
    return {
        "inputs": [source for source in sources if isinstance(source, dict)],
        "mounts": [source for source in sources if isinstance(source, str)],
    }


def _check_endpoint(field: Field, unsupported: Unsupported) -> None:
    if field.text() and not _AWS.fullmatch(field.text()):
        unsupported.refuse(
            field, "nodes reach S3 at their own AWS_ENDPOINT_URL, so set that there and remove this"
        )


def _s3_input(params: Field, target: str, unsupported: Unsupported) -> dict[str, str]:
    _check_endpoint(params["Endpoint"], unsupported)
    if params["Filter"].text() not in ("", ".*"):
        unsupported.refuse(params["Filter"], "an input is one object or a whole folder")
    if params["Partition"]["Type"].text().lower() not in ("", "none"):
        unsupported.refuse(params["Partition"], "give each task its own input with a sweep (--each-line)")
    key = params["Key"].text()
    folder, slash, name = key.rpartition("/")
    if name == "*":
        key, name = folder + slash, ""
    elif name.endswith("*"):
        raise refusal(params["Key"], "an input is one object, or a whole folder that ends with /")
    found = {"source": f"s3://{required(params['Bucket'])}/{key}"}
    if checksum := params["ChecksumSHA256"].text():
        try:
            found["sha256"] = binascii.a2b_base64(checksum, strict_mode=True).hex()
        except ValueError:
            raise params["ChecksumSHA256"].error("this is not base64: copy the checksum from S3") from None
    return found | {"target": posixpath.join(target, name) if name else target}


def output_of(item: Field, unsupported: Unsupported, harmless: str = "") -> str:
    path = required(unsupported.sift(item, "Name Path", harmless)["Path"])
    if item["Name"].text() not in ("", path.strip("/")):
        unsupported.change(item["Name"], f"results are named by their path, {quoted(path)}")
    return path.rstrip("/") + "/"


def publisher_of(kind: Field, params: Field, unsupported: Unsupported) -> str:
    match kind.text().lower():
        case "" | "noop" | "local" | "s3managed":
            # Bacalhau's `local` is what its `job get` fetches, which here is `cluster`.
            unsupported.sift(params, "", "Encoding TargetPath")
            return ""
        case "ipfs" | "estuary":
            unsupported.change(
                kind, "results stay in the cluster, and are not made public: use `bidwire get`"
            )
            return ""
        case "s3":
            unsupported.sift(params, "Bucket Key Endpoint", "Region Encoding Compress")
            _check_endpoint(params["Endpoint"], unsupported)
            key = params["Key"].text()
            prefix = key.partition("{")[0].rpartition("/")[0] if "{" in key else key
            unsupported.change(
                params["Key"], f"each attempt gets a folder of plain files below {quoted(prefix)}"
            )
            return f"s3://{required(params['Bucket'])}/{prefix}"
    raise refusal(kind, "publish to local or s3")

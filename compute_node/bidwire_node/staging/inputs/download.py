"""A download that goes on where its last try broke off, as long as the file is still the same."""

import re
from pathlib import Path

from urllib3 import BaseHTTPResponse

from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs import http_get
from bidwire_node.staging.inputs.checksum import check_file
from bidwire_node.staging.url_rules import UrlRules
from bidwire_shared.files import safe_paths
from bidwire_shared.model.job import Input
from bidwire_shared.runtime.threads import checkpoint

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-[0-9]{1,20}/([0-9]{1,20})", re.IGNORECASE)


class Download:
    """`furthest` is the most bytes that a try has reached. The methods block."""

    def __init__(self, rules: UrlRules, item: Input, path: Path, is_cached: IsCached) -> None:
        self._rules, self._item, self._path, self._is_cached = rules, item, path, is_cached
        self.furthest = self._size = 0
        # Of the answer that the file on disk began with.
        self._total: int | None = None
        self._version: str | None = None
        self._validator = ""

    def attempt(self) -> str | None:
        """The file's version, once it is whole or found in the cache. Raises `Passing` if it breaks off."""
        headers = {}
        # Only a validator or the checksum can show that two parts are of one file.
        if self._size and (self._validator or self._item.sha256):
            headers["Range"] = f"bytes={self._size}-"
            if self._validator:
                headers["If-Range"] = self._validator
        with http_get.get(self._rules, self._item.source, headers) as response:
            if response.status == 200:
                self._path.unlink(missing_ok=True)
                self._size, self._total = 0, response.length_remaining
                self._validator = http_get.validator_of(response)
                self._version = self._item.sha256 or http_get.version_of(response)
                if self._version is not None and self._is_cached(self._version):
                    return self._version
                safe_paths.write_file(self._path.parent, self._path.name, ())
            elif not self._continues(response):
                self._size = 0
                response.close()
                return self.attempt()
            self._append(response)
        if self._total is not None and self._size != self._total:
            raise http_get.Passing(f"the server sent {self._size:,} of {self._total:,} bytes")
        check_file(self._path, self._item.sha256)
        return self._version

    def _continues(self, response: BaseHTTPResponse) -> bool:
        """Some servers honour Range and ignore If-Range, so the answer's own validator is compared too."""
        found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not found or int(found[1]) != self._size or self._total not in (None, int(found[2])):
            return False
        self._total = int(found[2])
        validators = (response.headers.get("ETag"), response.headers.get("Last-Modified"))
        return self._validator in validators or (bool(self._item.sha256) and not self._validator)

    def _append(self, response: BaseHTTPResponse) -> None:
        with open(self._path, "ab") as file:
            for block in http_get.body_of(response):
                checkpoint()
                self._size += file.write(block)
                self.furthest = max(self.furthest, self._size)

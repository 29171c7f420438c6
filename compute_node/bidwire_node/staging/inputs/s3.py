"""An input that is an S3 object, or all the objects below a prefix, read with the node's credentials."""

from pathlib import Path

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs.checksum import check_file
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.errors import InputError
from bidwire_shared.files import s3
from bidwire_shared.model.job import Input
from bidwire_shared.runtime.threads import in_thread


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    rules.urls.check(item.source, unfinished)
    return rules.surcharge(item.source)


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    rules.urls.check(item.source)

    def download(path: Path, is_cached: IsCached) -> str:
        objects = rules.s3.find(item.source)
        if item.sha256 and (len(objects) > 1 or objects[0].key != s3.split(item.source)[1]):
            raise InputError("a sha256 fits one object, and this is a prefix: remove the checksum")
        version = f"{item.sha256} {objects}"
        if not is_cached(version):
            rules.s3.download(item.source, objects, path)
            check_file(path, item.sha256)
        return version

    await rules.cache.use(rules.owner, item.source, lambda *args: in_thread(download, *args), target.copy)

"""Sizes, durations, CPUs and GPUs: from the text that people type, and back into words."""

import math
import re
from decimal import Decimal

from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Resources
from bidwire_shared.model.volumes import VolumeRequest
from bidwire_shared.wire import MAX_AMOUNT, MAX_SECONDS

_BINARY = {f"{letter}iB": 1024**power for power, letter in enumerate("KMGTP", 1)}
_DECIMAL = {f"{letter}B": 1000**power for power, letter in enumerate("KMGTP", 1)}
_LARGEST_FIRST = sorted((_BINARY | _DECIMAL).items(), key=lambda unit: -unit[1])
_BYTES_IN = {"b": 1, "byte": 1, "bytes": 1} | {
    spelling.lower(): size for name, size in _LARGEST_FIRST for spelling in (name, name[:-1])
}
_SECONDS_IN = {
    spelling: Decimal(seconds)
    for seconds, spellings in (
        ("0.001", "ms millisecond milliseconds"),
        ("1", "s sec secs second seconds"),
        ("60", "m min mins minute minutes"),
        ("3600", "h hr hrs hour hours"),
        ("86400", "d day days"),
        ("604800", "w week weeks"),
    )
    for spelling in spellings.split()
}
_QUANTITY = r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?)\s*([a-z]*)"
_ONE_QUANTITY = re.compile(_QUANTITY)
_DURATION_PART = re.compile(_QUANTITY + r"\s*")
# As Slurm and PBS write them: hours:minutes:seconds, or days-hours with the rest or without.
_CLOCK = re.compile(r"(?:([0-9]+)-|(?=.*:.*:))([0-9]+)(?::([0-5]?[0-9]))?(?::([0-5]?[0-9]))?")
_LONGEST_QUANTITY = 64


def quoted(text: str, limit: int = 60) -> str:
    """A user's text for an error message: short, and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def _refusal(text: str, kind: str, fix: str) -> InputError:
    if text.strip().startswith("-"):
        fix = "it cannot be negative"
    elif re.search(r"[0-9],[0-9]", text):
        fix = "write a point for decimals, and no separator between thousands"
    return InputError(f"{quoted(text)} is not {kind}: {fix}")


def _quantity(text: str, kind: str, fix: str) -> tuple[Decimal, str]:
    match = len(text) <= _LONGEST_QUANTITY and _ONE_QUANTITY.fullmatch(text.strip().lower())
    if not match:
        raise _refusal(text, kind, fix)
    return Decimal(match[1]), match[2]


def parse_size(text: str) -> int:
    """Bytes. 8G and 8GB are decimal, 8Gi and 8GiB binary. Only 0 needs no unit."""
    fix = "write a number and a unit, such as 512MiB, 8GiB or 8GB"
    number, unit = _quantity(text, "a size", fix)
    if not unit and number:
        typed = text.strip()
        raise InputError(f"the size {typed} has no unit: write {typed}MiB or {typed}GiB, for example")
    if unit and unit not in _BYTES_IN:
        raise _refusal(text, "a size", fix)
    size = math.ceil(number * _BYTES_IN.get(unit, 1))
    if size > MAX_AMOUNT:
        raise InputError(f"the size {quoted(text)} is above the limit of {format_size(MAX_AMOUNT)}")
    return size


def parse_duration(text: str) -> float:
    """Seconds, from text such as 90s, 1.5h, 1h30m, 2:00:00 or 3-00:00:00. Only 0 needs no unit."""
    fix = "write a number and a unit (ms, s, m, h, d), such as 90s, 2h or 1h30m"
    typed = text.strip().lower()
    if not typed or len(typed) > _LONGEST_QUANTITY:
        raise _refusal(text, "a duration", fix)
    if clock := _CLOCK.fullmatch(typed):
        typed = "".join(
            f"{number}{unit}" for number, unit in zip(clock.groups(), "dhms", strict=True) if number
        )
    elif short := re.fullmatch(r"([0-9]+):([0-5][0-9])", typed):
        first, second = map(int, short.groups())
        raise InputError(
            f"the duration {typed} could be hours or minutes: write {first}h{second}m or {first}m{second}s"
        )
    total, position = Decimal(0), 0
    while position < len(typed):
        part = _DURATION_PART.match(typed, position)
        if part and part[1] == typed:
            if Decimal(typed):
                raise InputError(f"the duration {typed} has no unit: write {typed}s, {typed}m or {typed}h")
            return 0.0
        if not part or part[2] not in _SECONDS_IN:
            raise _refusal(text, "a duration", fix)
        total += Decimal(part[1]) * _SECONDS_IN[part[2]]
        position = part.end()
    if total > MAX_SECONDS:
        raise InputError(f"the duration {quoted(text)} is above the limit of {MAX_SECONDS:,} seconds")
    return float(total)


def _thousandths(text: str, word: str, fix: str, most: int) -> int:
    kind = f"a number of {word}s"
    number, unit = _quantity(text, kind, fix)
    if unit not in ("", "m"):
        raise _refusal(text, kind, fix)
    # Rounding down lets three shares of 1/3 fit in one.
    milli = math.floor(number if unit else number * 1000)
    if number and not milli:
        raise InputError(f"{quoted(text)} is below the smallest share of a {word}, 0.001")
    if milli > most:
        raise InputError(f"{quoted(text)} is above the limit of {plural(most // 1000, word)}")
    return milli


def parse_cpu(text: str) -> int:
    """Thousandths of a CPU."""
    return _thousandths(text, "CPU", "write 2, 0.5 or 500m, for example", MAX_AMOUNT)


def parse_gpu(text: str) -> int:
    """Thousandths of a GPU: a share of one, or a whole number of them."""
    fix = "write a share of one GPU, such as 0.5, or a whole number"
    milli = _thousandths(text, "GPU", fix, MAX_GPUS * WHOLE_GPU)
    check_gpu_milli(milli)
    return milli


def parse_gpu_total(text: str) -> int:
    """Thousandths of a GPU, over any number of tasks and nodes."""
    return _thousandths(text, "GPU", "write 8 or 0.5, for example", MAX_AMOUNT)


def check_gpu_milli(milli: int) -> None:
    whole, share = divmod(milli, WHOLE_GPU)
    if whole and share:
        raise InputError(
            f"{format_milli(milli)} GPUs is neither a share of one GPU nor a whole number:"
            f" ask for {whole} or {whole + 1}"
        )


def format_size(size: int) -> str:
    """A size for people: exact where a unit gives a short whole number, else to one decimal."""
    for name, unit in _LARGEST_FIRST:
        if size % unit == 0 and 0 < abs(size) // unit < 1000:
            return f"{size // unit}{name}"
    for name, unit in reversed(_BINARY.items()):
        if abs(size) >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + name
    return f"{size}B"


def exact_size(size: int) -> str:
    """A size that `parse_size` reads back unchanged."""
    whole = (f"{size // unit}{name}" for name, unit in _LARGEST_FIRST if size and size % unit == 0)
    return next(whole, f"{size}B")


def format_duration(seconds: float) -> str:
    """A duration for people, in its two largest units: 250ms, 1.5s, 1h30m."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(place for place, (number, _) in enumerate(parts) if number)
    return "".join(f"{number}{unit}" for number, unit in parts[first : first + 2] if number)


def exact_duration(seconds: float) -> str:
    """A duration that `parse_duration` reads back unchanged."""
    short = format_duration(seconds)
    return short if parse_duration(short) == seconds else repr(seconds).removesuffix(".0") + "s"


def format_milli(milli: int) -> str:
    """Thousandths as a plain number: 500 is "0.5", and 2000 is "2"."""
    whole, rest = divmod(abs(milli), 1000)
    return f"{'-' if milli < 0 else ''}{whole}.{rest:03}".rstrip("0").rstrip(".")


def describe_milli(milli: int, word: str) -> str:
    """Thousandths with their noun: "0.5 GPU", "1 CPU", "2 CPUs"."""
    return f"{format_milli(milli)} {word}{'' if 0 < milli <= 1000 else 's'}"


def describe_need(need: Resources) -> str:
    """What a task needs, in words: "2 CPUs, 8GiB, 0.5 GPU"."""
    parts = [describe_milli(need.cpu_milli, "CPU")]
    if need.memory_bytes:
        parts.append(format_size(need.memory_bytes))
    if need.disk_bytes:
        parts.append(f"{format_size(need.disk_bytes)} of disk")
    if need.gpu_milli:
        parts.append(describe_milli(need.gpu_milli, "GPU"))
    if need.gpu_memory_bytes:
        parts.append(f"{format_size(need.gpu_memory_bytes)} of GPU memory")
    models = f" ({' or '.join(need.gpu_models)})" if need.gpu_models else ""
    return ", ".join([", ".join(parts) + models, *map(describe_volume, need.volumes)])


def describe_volume(request: VolumeRequest) -> str:
    size = format_size(request.size_bytes)
    return f"{size} of a shared volume" if request.kind == "shared" else f"a whole {request.kind} of {size}"


def plural(n: int, word: str) -> str:
    """A count with its noun: "1 task", "2,000 tasks", "3 retries"."""
    if n == 1:
        return f"1 {word}"
    if re.search(r"[^aeiou]y$", word):
        return f"{n:,} {word[:-1]}ies"
    return f"{n:,} {word}{'es' if word.endswith(('s', 'x', 'ch', 'sh')) else 's'}"

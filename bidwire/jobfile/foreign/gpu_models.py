"""Reads the GPU models in other schedulers' node labels."""

import re

from bidwire.manifests.gpus import MODEL_LABELS

_LABELS = frozenset(
    {*MODEL_LABELS, "k8s.amazonaws.com/accelerator", "aliyun.accelerator/nvidia_name", "gpu.nvidia.com/class"}
    | {"karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name", "gpu.nvidia.com/model"}
    | {"karpenter.azure.com/sku-gpu-name"}
)
_ABOUT_GPUS = re.compile(r"gpu|accelerator|nvidia", re.IGNORECASE)
_MAKER = re.compile(r"\A(?:(?:nvidia|tesla|geforce)[-_ ]?)+|-vws\Z", re.IGNORECASE)
_MODEL = re.compile(r"(?:[abhklmptv]|g[bh])[0-9]{1,4}[gs]?(?![a-z0-9])|[rg]tx|titan|quadro", re.IGNORECASE)
# Clouds' names that are not words of the card's own name.
_CLOUD_NAMES = {
    "A100-80GB": ("A100-SXM4-80GB", "A100-80GB"),
    "A100-40GB": ("A100-SXM4-40GB", "A100-PCIE-40GB"),
    "H100-80GB": ("H100",),
    "H100-MEGA-80GB": ("H100",),
    "H200-141GB": ("H200",),
}


def is_about_gpus(text: str) -> bool:
    return bool(_ABOUT_GPUS.search(text))


def is_model_label(key: str, values: tuple[str, ...]) -> bool:
    """Clusters also make up their own, such as gpu-type: rtx-3090."""
    return key in _LABELS or (is_about_gpus(key) and bool(values) and all(map(names_a_model, values)))


def names_a_model(text: str) -> bool:
    return bool(_MODEL.match(_MAKER.sub("", text)))


def models_of(key: str, value: str) -> tuple[str, ...]:
    """The words to find in a card's name, of which one will do."""
    if key == MODEL_LABELS[0]:
        # This label is the card's own name.
        return (value.removesuffix("-SHARED"),)
    model = re.sub(r"\A([RG]TX)(?=\w)", r"\1-", _MAKER.sub("", value.strip()).upper().replace("_", "-"))
    return _CLOUD_NAMES.get(model, (model or value,))

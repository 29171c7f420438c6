"""The policies that only the simulator has, to compare with those of a cluster."""

from bidwire_shared.model.job import Placement

# Each is called with the mix. They are imported on first use, since some need numpy.
RIVALS = {
    "fgd": "fgd:Fgd",
    "best-fit": "classic:BestFit",
    "dot-product": "classic:DotProduct",
    "cosine": "classic:Cosine",
    "gpu-packing": "classic:GpuPacking",
    "skyline": "measures:Skyline",
    "lookahead": "measures:Lookahead",
    "random": "classic:Unpriced",
}
PLACEMENTS: dict[str, Placement] = {"spread": "spread", "binpack": "binpack", "balanced": "balanced"}
POLICIES = ("auto", *RIVALS, *PLACEMENTS)

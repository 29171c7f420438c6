"""An attempt after its award: its delivery, its reports, and what its failure says of its node."""

"""Stands in for a long training run: it saves a checkpoint after each epoch, and resumes from one."""

import json
import sys
import time
from pathlib import Path

epochs, checkpoint = int(sys.argv[1]), Path(sys.argv[2]) / "last.json"

epoch = json.loads(checkpoint.read_text())["epoch"] if checkpoint.exists() else 0
print(f"starting after epoch {epoch}")
checkpoint.parent.mkdir(parents=True, exist_ok=True)
while epoch < epochs:
    time.sleep(0.1)
    epoch += 1
    print(f"epoch {epoch}: loss {1 / epoch:.3f}")
    # A rename, so that a kill never leaves half a checkpoint.
    partial = checkpoint.with_suffix(".partial")
    partial.write_text(json.dumps({"epoch": epoch}))
    partial.replace(checkpoint)

# bidwire run -f job.yaml, and --gpu 8 for eight workers on each node.
name: train-across-nodes
command: [torchrun, train.py]
nodes: 2
upload: [.]
requirements: requirements.txt
checkpoint: checkpoints
outputs: [out]
timeout: 12h

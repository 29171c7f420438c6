# bidwire run -f job.yaml, and --gpu 1 to train on a GPU.
name: train
command: [python, train.py]
upload: [.]
requirements: requirements.txt
checkpoint: checkpoints
outputs: [out]
timeout: 12h
retries: 5

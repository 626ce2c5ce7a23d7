"""Time textsum's training step. fine_tuning.py runs this script.

Arguments: the model, a JSONL file of batches, the LoRA rank (0 for none), the precision, and bin/.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from common import read_jsonl

from textsum_cli.cli.process import configure_allocator
from textsum_cli.data.mixture import TrainingData
from textsum_cli.data.shards import PreprocessedDataset
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.training.setup import TrainRequest, create_model, resolve_run_config
from textsum_cli.training.train_step import TrainStep

model_name, batch_path, rank, precision, data_directory = sys.argv[1:]
configure_allocator()
data = TrainingData([PreprocessedDataset(Path(data_directory))])
flags = {
    "init": model_name,
    "lora_rank": int(rank) or None,
    "precision": precision,
    "device": "cpu",
}
run_config = resolve_run_config(data, TrainRequest(None, None, flags), None, Path())
runtime, split = Runtime.from_settings(run_config.runtime), data.train_split
train_step = TrainStep(create_model(run_config, data, runtime), run_config.train, runtime)
warm_up_rows, *batches = (np.array(batch["rows"]) for batch in read_jsonl(Path(batch_path)))
loss_sum, token_count, _ = train_step.update_parameters(split, [warm_up_rows], 1e-4, 0).tolist()
start_time = time.perf_counter()
for step, rows in enumerate(batches, 1):
    train_step.update_parameters(split, [rows], 1e-4, step)
result = {
    "seconds": time.perf_counter() - start_time,
    "loss": loss_sum / token_count,
    "parameters": sum(p.numel() for p in train_step.model.parameters() if p.requires_grad),
}
print(json.dumps(result))

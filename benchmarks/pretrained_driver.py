"""One timed run of one engine, from text to text: pretrained_driver.py JOB.json

The peers run it with their own Python, so each engine imports only what it needs.
"""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

from instruction_peers import Summarize, create_ctranslate2_generator, create_llamacpp_engine

ENGINE_MODULES = {
    "textsum": ["textsum_cli.kernels.cpu.tuned", "textsum_cli.decoding.summarizer"],
    "transformers": ["transformers.modeling_utils"],
    "ctranslate2": ["ctranslate2"],
    "llamacpp": [],
}


def import_libraries(engine: str) -> ModuleType:
    """Import the engine's modules, and return the last one."""
    if engine == "ctranslate2":  # it would import these if it could, which adds to its start-up
        for module_name in ("torch", "transformers"):
            sys.modules.setdefault(module_name, None)
    return list(map(import_module, ["tokenizers", "huggingface_hub", *ENGINE_MODULES[engine]]))[-1]


def get_peak_mib() -> float:
    """Return the peak RSS. Unlike `getrusage`, this excludes the parent's memory before exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def create_textsum_engine(job: SimpleNamespace) -> Summarize:
    from textsum_cli import Summarizer

    runtime = {"device": job.device, "precision": job.precision, "threads": job.threads}
    model = Summarizer.load(job.model, **runtime | getattr(job, "runtime", {}))
    settings = {"beam": job.beam, "batch_size": job.batch_size, "transformers_rules": True}
    settings |= {"min_length": job.length, "max_length": job.length}
    if hasattr(job, "prompt"):
        settings |= {"prompt": job.prompt, "max_length": job.max_length}
    return lambda texts: [(r.best.text, len(r.best.ids)) for r in model.stream(texts, **settings)]


class PeerConfig:
    """The model's own summarization settings, and its tokenizer."""

    def __init__(self, job: SimpleNamespace) -> None:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        def find_file(name: str) -> str:
            local_path = Path(job.model, name)
            return (
                str(local_path)
                if local_path.exists()
                else hf_hub_download(job.model, name, local_files_only=True)
            )

        config = json.loads(Path(find_file("config.json")).read_text())
        self.is_bart = config["model_type"] == "bart"
        self.settings = config["task_specific_params"]["summarization"] | {"num_beams": job.beam}
        self.prefix = self.settings.pop("prefix", "")
        if job.length:
            step_count = 1 + self.is_bart + job.length
            self.settings |= {"min_length": step_count, "max_length": step_count + self.is_bart}
        self.tokenizer = Tokenizer.from_file(find_file("tokenizer.json"))
        self.tokenizer.enable_truncation(1024 if self.is_bart else 512)
        self.pad = config["pad_token_id"]

    def encode(self, texts: list[str]) -> list:
        return self.tokenizer.encode_batch([self.prefix + text for text in texts])

    def decode(self, ids: list[int]) -> tuple[str, int]:
        return " ".join(self.tokenizer.decode(ids).split()), sum(i > 2 for i in ids)


def create_transformers_engine(job: SimpleNamespace) -> Summarize:
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForSeq2SeqLM

    torch.set_num_threads(job.threads)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job.precision]
    model, peer_config = (
        AutoModelForSeq2SeqLM.from_pretrained(job.model, dtype=dtype),
        PeerConfig(job),
    )
    model.to(job.device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew at every step

    def summarize(texts: list[str]) -> list[tuple[str, int]]:
        rows = [torch.tensor(encoding.ids) for encoding in peer_config.encode(texts)]
        order, results = sorted(range(len(rows)), key=lambda i: len(rows[i])), {}
        for start in range(0, len(order), job.batch_size):
            batch = order[start : start + job.batch_size]
            ids = pad_sequence([rows[i] for i in batch], True, peer_config.pad).to(job.device)
            output = model.generate(
                ids, attention_mask=ids != peer_config.pad, **peer_config.settings
            )
            results |= dict(zip(batch, map(peer_config.decode, output.tolist()), strict=True))
        return [results[i] for i in range(len(rows))]

    return summarize


def create_ctranslate2_engine(job: SimpleNamespace) -> Summarize:
    ctranslate2 = import_libraries("ctranslate2")

    peer_config = PeerConfig(job)
    translator = ctranslate2.Translator(
        job.converted_directory,
        device=job.device,
        compute_type={"fp32": "float32", "bf16": "bfloat16", "int8": "int8"}[job.precision],
        inter_threads=job.worker_count,
        intra_threads=job.threads // job.worker_count,
    )

    def summarize(texts: list[str]) -> list[tuple[str, int]]:
        results = translator.translate_batch(  # sorts by length itself
            [encoding.tokens for encoding in peer_config.encode(texts)],
            target_prefix=[["<s>"]] * len(texts) if peer_config.is_bart else None,
            max_batch_size=job.batch_size,
            beam_size=job.beam,
            length_penalty=peer_config.settings["length_penalty"],
            no_repeat_ngram_size=peer_config.settings["no_repeat_ngram_size"],
            min_decoding_length=peer_config.settings["min_length"] - 1,
            max_decoding_length=peer_config.settings["max_length"] - 1 - peer_config.is_bart,
        )
        rows = (map(peer_config.tokenizer.token_to_id, result.hypotheses[0]) for result in results)
        return [peer_config.decode([i for i in row if i is not None]) for row in rows]

    return summarize


def main() -> None:
    job = SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))
    job.device = "cpu"
    engines = {
        "textsum": create_textsum_engine,
        "transformers": create_transformers_engine,
        "ctranslate2": create_ctranslate2_engine,
    }
    if hasattr(job, "prompt"):
        engines |= {"ctranslate2": create_ctranslate2_generator, "llamacpp": create_llamacpp_engine}
    import_libraries(job.engine)
    import_mib = get_peak_mib()
    summarize = engines[job.engine](job)
    if len(job.texts) > 1:  # one text alone is for timing the whole process
        summarize([job.texts[0][:200]])
    start = time.perf_counter()
    if job.batch_size == 1:
        results = [summarize([text])[0] for text in job.texts]
    else:
        results = summarize(job.texts)
    output = {"seconds": time.perf_counter() - start, "results": results, "import_mib": import_mib}
    if job.engine != "llamacpp":  # whose server is a child process
        output["peak_rss_mib"] = get_peak_mib()
    print(json.dumps(output))


if __name__ == "__main__":
    main()

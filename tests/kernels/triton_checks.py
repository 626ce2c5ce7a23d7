"""Run by test_triton.py in its own process, because Triton reads TRITON_INTERPRET on import.

Prints the kernels that passed: in the interpreter, or in the compiler for the given capabilities.
"""

import sys
from dataclasses import replace

import torch
import triton
from graph_helpers import META, NoHostTransferMode
from helpers import create_random_model, create_summarizer, generate_texts
from model_helpers import CPU, create_random_batch
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type
from triton_cases import (
    check_drafts,
    check_dropout,
    check_gradients,
    check_key_outliers,
    check_lstm,
    compute_gradients,
)

from textsum_cli.kernels.causal import CausalConfig, DecodeContext, LayerCache
from textsum_cli.kernels.cuda import cross_attention, lstm
from textsum_cli.kernels.cuda.tuned import TritonKernels
from textsum_cli.kernels.cuda.validator import KernelValidator
from textsum_cli.kernels.runtime import Runtime
from textsum_cli.slots import Capacity
from textsum_cli.training.objectives import LikelihoodObjective
from textsum_cli.training.static_batches import pack_batch, unpack_batch

VARIANTS = [("transformer", "odd-sizes"), ("transformer", "bart"), ("lstm-attn", "coverage")]
DECODER_ONLY = "transformer", "decoder-only"
WINDOW_OPTIONS = {"attention_window": 6, "heads": 4, "head_width": 12}
MAX_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89, the least among the supported GPUs
LAUNCH_OPTIONS = ("num_warps", "num_stages", "launch_cooperative_grid", "enable_fp_fusion")


def decode_ids(variant, kernels, **options):
    runtime = Runtime(CPU, "fp32", kernels) if kernels else None
    model = create_random_model(*variant, **options)
    results = create_summarizer(model, runtime=runtime, kernels="plain").stream(
        generate_texts(2, max_length=12), beam=2, min_length=3, max_length=3
    )
    return [result.best.ids for result in results]


def remove_interpreter_overhead():
    """Skip the work of Triton's interpreter that changes no result. It is most of its time."""
    # It computes each integer operation again in 64 bits, for an assertion that is disabled.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches all of triton.language at each call of a device function, not only at the first.
    call_function, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call_without_patching(function, *arguments, **keywords):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **keywords)
        patched_modules.add(function.fn.__module__)
        return call_function(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_without_patching


def run_in_interpreter():
    remove_interpreter_overhead()
    cross_attention.MAX_TASKS_TO_SPLIT = 4  # shrinks the validator's samples, which exceed it
    kernels = TritonKernels(torch.float32, CPU)
    quantized = TritonKernels(torch.float16, CPU, quantized=True)  # the interpreter has no bf16
    quantized.validator._tolerance = 3e-2
    for variant in VARIANTS:
        assert decode_ids(variant, kernels) == decode_ids(variant, None), variant
    decode_ids(VARIANTS[1], quantized)
    for variant in (VARIANTS[0], VARIANTS[2]):  # the validator's samples span several blocks
        check_gradients(variant, Runtime(CPU, "fp32", kernels), 1e-4, is_short=True)
    check_drafts(VARIANTS[1], Runtime(CPU, "fp32", kernels))
    check_drafts(DECODER_ONLY, Runtime(CPU, "fp32", kernels), **WINDOW_OPTIONS)
    check_gradients(
        DECODER_ONLY, Runtime(CPU, "fp32", kernels), 1e-4, is_short=True, **WINDOW_OPTIONS
    )
    check_key_outliers(quantized, CPU, CausalConfig(5, 1, 16, 0.25, None))
    check_lstm(kernels, CPU, 40, row_count=3, step_count=3, tolerance=1e-4)
    check_dropout(kernels, CPU)
    assert not kernels.validator.failed | quantized.validator.failed
    return {name for name, _ in kernels.validator.passed}


def check_capturability():
    """The code around the launches must not transfer between the host and the device."""
    JITFunction.run, KernelValidator.is_valid = lambda *_, **__: None, lambda *_: True
    runtime = Runtime(META, "fp32", TritonKernels(torch.float32, META, quantized=True))
    model = create_random_model(*DECODER_ONLY, **WINDOW_OPTIONS)
    decoder = model.create_decoder(runtime)
    with torch.inference_mode():
        decoder.allocate(Capacity.from_lengths(3, 2, 9, 4, 0))
        tokens = torch.zeros(3, 2, dtype=torch.long, device=META)
        with NoHostTransferMode():
            decoder.step(tokens, tokens[:, 0], 9)
    model.train().move_to_runtime(runtime)
    shape, packed = pack_batch(create_random_batch()[1], None)
    batch, objective = unpack_batch(shape, packed.to(META)), LikelihoodObjective(model)
    objective(batch)  # moves lookup tables to the device, as the pass before a capture does
    with NoHostTransferMode():
        objective(batch)[0].backward()
    assert not runtime.kernels.validator.failed


def record_launches():
    """Return each distinct launch of some large configurations. No kernel is executed."""
    launches = {}

    def record_launch(kernel, *arguments, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in LAUNCH_OPTIONS if name in constants}
        values = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: value for name, value in values.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else mangle_type(values[name])
            for name in kernel.arg_names
        }
        # Aligned pointers enable the pipelining that determines the shared memory.
        attributes = {
            (index,): [["tt.divisibility", 16]]
            for index, argument in enumerate(arguments)
            if isinstance(argument, torch.Tensor)
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
        launches[kernel.__name__, *signature.values(), *constants.values()] = source, options

    JITFunction.run, KernelValidator.is_valid = record_launch, lambda *_: True
    lstm._count_multiprocessors = lambda device: 100
    runtime = Runtime(CPU, "bf16", TritonKernels(torch.bfloat16, CPU, quantized=True))
    for variant, options in [
        (("transformer", "flan"), {"head_width": 128, "encoder_layers": 1, "dropout": 0.1}),
        (("transformer", "bart"), {"head_width": 64}),
        (("lstm-attn", "coverage"), {"hidden": 256}),
        (DECODER_ONLY, {"head_width": 128, "attention_window": 50}),
    ]:
        compute_gradients(variant, runtime, is_static=True, **options)
    with torch.inference_mode():
        scores = torch.zeros(2, 2, 100)
        runtime.kernels.log_normalizer(scores), runtime.kernels.select_top_k(scores, 3)

        attention = runtime.kernels.create_attention(2, 128, 1.0)
        caches = [attention.allocate_source_cache(2, 32, CPU) for _ in range(2)]
        source = attention._generate_tokens((3, 4), 2, CPU)
        attention.store_source_kv(*source, indices := torch.arange(2), *caches)
        attention.decode_cross_attention(torch.zeros(2, 4, 256), *caches, indices, 32)
        history = attention.allocate_history_cache(2, 8, 4, CPU)
        ancestors = torch.zeros(2, 4, 8, dtype=torch.long)
        attention.decode_self_attention(torch.zeros(2, 4, 768), history, ancestors, indices, None)

        causal = runtime.kernels.create_causal_attention(CausalConfig(12, 2, 128, 1.0, 50))
        caches = [causal.caches.allocate_source_cache(2, 32, CPU) for _ in range(2)]
        causal.caches.store_source_kv(*source, indices, *caches)
        causal.decode_attention(
            *(torch.zeros(2, 4, 1536), torch.zeros(2, 4, 512)),  # a draft, in a beam of 1
            LayerCache(*caches, history[:, :, :, :1]),
            DecodeContext(indices, 32, ancestors[:, :1], indices),
        )
    return launches


def compile_kernels(capabilities):
    check_capturability()
    launches = record_launches()
    for index, ((name, *_), (source, options)) in enumerate(launches.items()):
        # sm_80, 86 and 89 share their code generation, so they take turns.
        for capability in (capabilities[index % (len(capabilities) - 1)], capabilities[-1]):
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            shared_memory = compiled.metadata.shared
            assert compiled.asm["cubin"]
            assert capability == 90 or shared_memory <= MAX_SHARED_MEMORY, (name, shared_memory)
    return {name for name, *_ in launches}


if __name__ == "__main__":
    capabilities = list(map(int, sys.argv[1:]))
    print(*sorted(compile_kernels(capabilities) if capabilities else run_in_interpreter()))

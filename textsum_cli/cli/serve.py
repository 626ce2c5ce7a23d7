"""The `serve` command."""

import gc
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from textsum_cli.cli.decode import DECODE_FLAGS
from textsum_cli.cli.options import (
    Assignments,
    PromptFile,
    PromptText,
    TermsFile,
    UserDir,
    add_settings_options,
    read_prompt,
    read_protected_terms,
)
from textsum_cli.errors import UserError
from textsum_cli.settings import (
    DecodeSettings,
    RuntimeSettings,
    ServeSettings,
    config,
)
lazy from textsum_cli.cli.display import log_message
lazy from textsum_cli.cli.process import configure_allocator
lazy from textsum_cli.registry import load_user_dir
lazy from textsum_cli.serving.access import AccessPolicy, read_api_keys
lazy from textsum_cli.serving.app import create_app
lazy from textsum_cli.serving.server import Server, bind_socket, resolve_address
lazy from textsum_cli.serving.service import SummaryService


@add_settings_options("serve_overrides", ServeSettings)
@add_settings_options("decode_overrides", DecodeSettings, *DECODE_FLAGS)
@add_settings_options("runtime", RuntimeSettings, "device", "precision", "threads")
def run_serve(
    *,
    model: Annotated[
        Path,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="A run, a checkpoint, a Hugging Face id, or lead, textrank, lexrank or teaser.",
        ),
    ] = Path("checkpoints"),
    serve_overrides: config.Values,
    api_key_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Require a bearer token from FILE, one key per line."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option("--allow-unauthenticated", help="Listen on any --host without an API key."),
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--allowed-host", metavar="NAME", help="Accept this Host header too. Repeatable."
        ),
    ] = None,
    prompt: PromptText = None,
    prompt_file: PromptFile = None,
    terms_file: TermsFile = None,
    decode_overrides: config.Values,
    assignments: Assignments = None,
    runtime: config.Values,
    user_dir: UserDir = None,
) -> None:
    """Serve a model over HTTP. The search options are the defaults of its requests."""
    settings = config.build_settings(ServeSettings, serve_overrides)
    defaults, runtime = config.split_runtime_settings(
        config.parse_assignments(assignments or []) | decode_overrides | runtime
    )
    if prompt := read_prompt(prompt, prompt_file):
        defaults["prompt"] = prompt
    defaults |= read_protected_terms(terms_file)
    if api_key_file and allow_unauthenticated:
        raise UserError("--api-key-file cannot be combined with --allow-unauthenticated. Omit one.")
    address = resolve_address(settings.host, settings.port)
    if not (address.is_loopback or api_key_file or allow_unauthenticated):
        raise UserError(
            f"--host {settings.host} lets other machines use the model. Add --api-key-file FILE, "
            "or --allow-unauthenticated on a trusted network."
        )
    access_policy = AccessPolicy(
        read_api_keys(api_key_file) if api_key_file else [],
        [settings.host, *(allowed_hosts or [])] if address.is_loopback or allowed_hosts else None,
    )
    load_user_dir(user_dir)
    configure_allocator()
    # Bound first, so that a port in use is reported before the model loads.
    with (
        bind_socket(address) as listener,
        closing(SummaryService.load(model, defaults, runtime, settings)) as service,
    ):
        log_message(f"Warming up {service.model_name}.")
        service.warm_up()
        if provenance := service.provenance:
            log_message(f"Default settings: {config.format_values(provenance.settings)}")
        gc.freeze()  # a full collection of torch's objects would stall every request
        Server(create_app(service, access_policy), settings.request_timeout).run([listener])

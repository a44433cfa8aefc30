"""voxrt generate"""

import argparse
import re
import sys

from voxrt import OptionError
from voxrt.pipelines.generation import Sampling
from voxrt.text.formats import printable
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.model_options import add_engine_options, load_model
from voxrt_apps.terminal import DONE, note

MAX_PROMPT_BYTES = 2**24


def register(add_command: AddCommand) -> None:
    summary = "continue a text, or answer it, with a language model"
    parser = add_command("generate", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", help="the text, or - to read it from standard input")
    add("--chat", action="store_true", help="answer it as a message, through the chat template")
    add("--system", metavar="TEXT", help="instructions that come before the message")
    add("--max-tokens", type=int, default=Sampling.max_tokens, metavar="N", help="(%(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample tokens (0)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="or from the likeliest that add up to P")
    add("--seed", type=int, default=0, metavar="N", help="for sampling (0)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; may repeat")
    add_engine_options(parser, "smollm2-135m")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in Sampling.__annotations__}
    Sampling(**options)  # so that wrong usage costs no load
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if arguments.system is not None:
        roles = {"system": arguments.system, "user": prompt}
        prompt = [{"role": role, "content": text} for role, text in roles.items()]
    generation = load_model(arguments).generate(prompt, chat=arguments.chat, **options)
    try:
        for piece in generation:
            print(re.sub(r"[^\n\t]+", lambda part: printable(part[0]), piece), end="", flush=True)
    finally:
        if generation.text_so_far and not generation.text_so_far.endswith("\n"):
            print()
    if generation.ending == "max_tokens" and sys.stderr.isatty():
        note(f"Stopped after {arguments.max_tokens} tokens; --max-tokens allows more.")
    return DONE


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise OptionError(f"the prompt is over {MAX_PROMPT_BYTES} bytes; shorten it")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise OptionError("standard input is not UTF-8 text; save it as UTF-8") from error

"""A conversation as the text that a chat model was trained on."""

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn, TypeAlias

from voxrt.errors import OptionError, one_line

Message: TypeAlias = Mapping[str, str]
_WORD_JOINER = "\u2060"


def render(
    template: str, messages: Sequence[Message], names: Mapping[str, str], controls: Collection[str]
) -> str:
    """The template comes from a checkpoint, so it runs in Jinja's sandbox.

    names: what it may refer to, such as bos_token.
    controls: the control tokens' spellings. In a message, each is broken up so that it stays text.
    """
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    spelled = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def plain(message: Message) -> dict[str, str]:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise OptionError('each message must be like {"role": "user", "content": "Hello"}')
        return {
            key: spelled.sub(lambda found: _WORD_JOINER.join(found[0]), message[key])
            for key in ("role", "content")
        }

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    conversation = list(map(plain, messages))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **more: json.dumps(
        x, **{"ensure_ascii": False, **more}
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": time.strftime}
    # These tags only mark the model's own turns, for training.
    source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", template)
    try:
        return environment.from_string(source).render(
            messages=conversation, add_generation_prompt=True, **names
        )
    except Exception as error:  # a template can raise anything
        raise OptionError(f"the model's chat template failed: {one_line(error)}") from error

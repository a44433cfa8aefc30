"""A family reads a checkpoint and yields graph specs. It knows no target."""

import pkgutil

from voxrt.errors import ExportError
from voxrt_exporters.spec import Family

FAMILIES = {
    "whisper": "whisper:Whisper",
    "canary": "canary:Canary",
    "indic_canary": "canary_indic:IndicCanary",
    "indic_transcribe": "canary_indic:IndicCanary",
    "voxtral_realtime": "voxtral:Voxtral",
    "ecapa": "ecapa:Ecapa",
    "clip": "clip:Clip",
    **dict.fromkeys(("llama", "mistral", "qwen2", "mixtral"), "causal_lm:CausalLM"),
}
"""By a checkpoint's model type. Each is imported only when it is needed."""


def find_family(name: str, model_type: str) -> type[Family]:
    if model_type not in FAMILIES:
        raise ExportError(f"{name} is a {model_type} model; voxrt exports {', '.join(FAMILIES)}")
    family: type[Family] = pkgutil.resolve_name(f"{__name__}.{FAMILIES[model_type]}")
    return family

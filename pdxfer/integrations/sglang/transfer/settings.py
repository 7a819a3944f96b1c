"""The back end's settings. SGLang has no flag for them, so they come from the environment."""

import json
import os

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg

from pdxfer.errors import InvalidArgument
from pdxfer.integrations._transfer_settings import TransferSettings

VARIABLE = "PDXFER_SGLANG"


def read_settings() -> TransferSettings:
    text = os.environ.get(VARIABLE, "").strip() or "{}"
    try:
        given = json.loads(text)
    except ValueError as error:
        raise InvalidArgument(f"{VARIABLE} is {text!r}, which is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise InvalidArgument(f"{VARIABLE} is {text!r}, and must be a JSON object.")
    if get_disagg().disaggregation_mode == "prefill":
        timeout = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT
    else:
        timeout = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT
    # SGLang's router passes on the host of prefill's URL as it was typed, which may be a name.
    defaults = {"allow": ["127.0.0.0/8", "::1", "localhost"], "prefill_timeout": timeout.get()}
    return TransferSettings(defaults | given, VARIABLE)

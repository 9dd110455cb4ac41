import pytest

from tests.helpers.serving import in_thread
from tests.helpers.templates import scripted_model, source_of

_CALL = ["Try ", "the ", "table.", "</think>", "\n\n", "<tool_call>", "\n<function=tides>\n<parameter=input>\n"]
_CALL += ["Bre", "st", "\n</parameter>\n</function>\n", "</tool_call>"]
_AFTER_RESULT = "</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"
_REPLIES = [[_AFTER_RESULT, "Read it.", "\n</think>\n\n", "At ", "noon", " today."]]


@pytest.fixture(scope="module")
def tides_api(tmp_path_factory):
    """Its model thinks "Try the table." and calls tides(input="Brest"). After a result it says "At noon today."."""
    folder = scripted_model(tmp_path_factory.mktemp("tides"), source_of("qwen3_5_think"), _CALL, replies=_REPLIES)
    with in_thread(folder, dtype="float32", max_model_len=4096) as api:
        yield api
